//! Tables of text, which each renderer lays out in its own way.

use serde::Serialize;

/// A row of a table, from anything that can be displayed.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;

#[derive(Default, Serialize)]
pub struct Table {
    pub title: String,
    /// An `l` or an `r` for each column.
    pub alignment: String,
    pub head: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// A bar for each row, as a share of the whole.
    pub bars: Vec<f64>,
}

impl Table {
    pub fn new(
        title: &str,
        alignment: &str,
        head: &[&str],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let (head, rows) = (head.iter().map(|name| name.to_string()).collect(), Vec::from_iter(rows));
        Self { title: title.into(), alignment: alignment.into(), head, rows, bars: Vec::new() }
    }

    /// A row for each figure that is known, with its name and a note.
    pub fn of_figures<'a>(
        title: &str,
        figures: impl IntoIterator<Item = (&'a str, Option<impl ToString>, &'a str)>,
    ) -> Self {
        let rows = figures.into_iter().filter_map(|(name, figure, note)| Some(row![name, figure?, note]));
        Self::new(title, "lrl", &[], rows)
    }

    /// The columns side by side, with `unknown` in their empty cells. Names and remarks go left, and figures right.
    pub fn of_columns(title: &str, columns: &[Column], unknown: &str) -> Self {
        let head: Vec<_> = columns.iter().map(|column| column.head.as_str()).collect();
        let alignment: String = head
            .iter()
            .map(|name| if matches!(*name, "card" | "cards" | "layout" | "") { 'l' } else { 'r' })
            .collect();
        let row = |index: usize| {
            columns.iter().map(|column| column.cells[index].as_deref().unwrap_or(unknown).into()).collect()
        };
        Self::new(
            title,
            &alignment,
            &head,
            (0..columns.first().map_or(0, |first| first.cells.len())).map(row),
        )
    }
}

#[derive(Clone)]
pub struct Column {
    pub head: String,
    cells: Vec<Option<String>>,
}

/// Builds the columns of a table that has a row for each item.
pub struct Columns<T> {
    items: Vec<T>,
    pub built: Vec<Column>,
}

impl<T: Copy> Columns<T> {
    pub fn of(items: impl IntoIterator<Item = T>) -> Self {
        Self { items: Vec::from_iter(items), built: Vec::new() }
    }

    /// Adds a column, unless it would be empty.
    pub fn add<Cell: ToString>(mut self, head: &str, cell: impl Fn(T) -> Option<Cell>) -> Self {
        let cells: Vec<_> = self.items.iter().map(|item| Some(cell(*item)?.to_string())).collect();
        if cells.iter().any(Option::is_some) {
            self.built.push(Column { head: head.into(), cells });
        }
        self
    }
}
