//! Small pieces of text that several renderers need.

use comfy_table::{CellAlignment, Table, presets};
use vramscope_report::{Bytes, Estimate};

/// Prose is wrapped at this many columns.
const WIDTH: usize = 100;
/// From this many seconds, a time is given in hours.
const HOURS_FROM: f64 = 1800.0;

/// Makes the user's text safe for a terminal: control characters are spelled out.
pub fn plain(text: &str) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Words as a shell would need them.
pub fn command(words: &[String]) -> String {
    let quoted = words.iter().map(|word| shlex::try_quote(word).map_or(word.clone(), Into::into));
    quoted.collect::<Vec<_>>().join(" ")
}

/// A count to three figures, such as `8.03B`.
pub fn count(number: u64) -> String {
    let mut scaled = number as f64;
    for suffix in ["", "K", "M", "B"] {
        if scaled < 999.5 {
            return three_figures(scaled) + suffix;
        }
        scaled /= 1000.0;
    }
    three_figures(scaled) + "T"
}

/// A whole number with commas, such as `476,016`.
pub fn thousands(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", thousands(number / 1000), number % 1000),
    }
}

/// A figure, or a dash if it is not known.
pub fn known(figure: Option<impl ToString>) -> String {
    figure.map_or("-".into(), |figure| figure.to_string())
}

/// A difference of sizes, with its sign.
pub fn growth(bytes: i128) -> String {
    let sign = match bytes {
        ..0 => "-",
        0 => "",
        1.. => "+",
    };
    format!("{sign}{}", Bytes(bytes.unsigned_abs() as u64))
}

/// Seconds, in the unit that suits them.
pub fn duration(seconds: f64) -> String {
    let (scale, unit) = unit_for(seconds);
    format!("{} {unit}", rate(seconds * scale))
}

/// A time with its range, such as `412 ms (375 to 453)`.
pub fn estimate(Estimate { seconds, low, high }: Estimate) -> String {
    let (scale, _) = unit_for(seconds);
    format!("{} ({} to {})", duration(seconds), rate(low * scale), rate(high * scale))
}

fn unit_for(seconds: f64) -> (f64, &'static str) {
    match seconds {
        ..0.000_999_5 => (1e6, "µs"),
        ..0.9995 => (1e3, "ms"),
        ..HOURS_FROM => (1.0, "s"),
        _ => (1.0 / 3600.0, "h"),
    }
}

/// To the cent or to two figures, and in whole dollars from a hundred.
pub fn dollars(amount: f64) -> String {
    match amount {
        99.995.. => format!("${}", thousands(amount.round() as u64)),
        _ => format!("${amount:.*}", (1.0 - amount.log10().floor()).clamp(2.0, 8.0) as usize),
    }
}

/// Such as `a, b and c`.
pub fn list(items: &[String]) -> String {
    match items {
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => items.concat(),
    }
}

/// A number with at least three figures.
pub fn rate(number: f64) -> String {
    let decimals = [0.9995, 9.995, 99.95].iter().filter(|limit| number < **limit).count();
    format!("{number:.decimals$}")
}

fn three_figures(number: f64) -> String {
    let text = rate(number);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

/// Wraps a paragraph under `first`, which begins its first line.
pub fn paragraph(first: &str, text: &str) -> String {
    let rest = " ".repeat(console::measure_text_width(first));
    let options = textwrap::Options::new(WIDTH).initial_indent(first).subsequent_indent(&rest);
    textwrap::fill(text, options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation))
}

/// Rows in aligned columns, indented by two. `alignment` has an `l` or an `r` for each column.
pub fn columns(alignment: &str, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows);
    for (column, side) in table.column_iter_mut().zip(alignment.chars()) {
        column.set_padding((2, 0));
        column.set_cell_alignment(if side == 'r' { CellAlignment::Right } else { CellAlignment::Left });
    }
    table.trim_fmt()
}

/// A bar for a share between 0 and 1.
pub fn bar(share: f64) -> String {
    const CELLS: f64 = 24.0;
    const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
    let eighths = (share.clamp(0.0, 1.0) * CELLS * 8.0).round() as usize;
    "█".repeat(eighths / 8) + EIGHTHS[eighths % 8]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_have_three_figures() {
        let shown = [0, 100, 999, 1000, 134_515_008, 999_999_999, 8_030_261_248].map(count);
        assert_eq!(shown, ["0", "100", "999", "1K", "135M", "1B", "8.03B"]);
    }

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(plain("é\x1b[2J\n.py"), r"é\u{1b}[2J\n.py");
    }
}
