//! Searches over the user's own program, whose command has a `{NAME}` for each value.

mod fastest;
mod largest;

use std::ffi::OsString;

use vramscope_launch::{Error, Program, Result};
use vramscope_protocol::job::Axis;

pub use self::{
    fastest::{Variable, vary_program},
    largest::search_program,
};

fn require_placeholder(program: &Program, name: &str) -> Result<()> {
    let placeholder = format!("{{{name}}}");
    if program.command.iter().skip(1).filter_map(|word| word.to_str()).any(|word| word.contains(&placeholder))
    {
        return Ok(());
    }
    Err(Error::Input(format!(
        "the command has no {placeholder}. Put it where the number goes, as in --batch-size {placeholder}"
    )))
}

/// The program with each value in place of its name.
fn filled<'a, 'b>(program: &Program, values: impl IntoIterator<Item = (&'a str, &'b str)>) -> Program {
    let mut program = program.clone();
    for (name, value) in values {
        for word in &mut program.command {
            let text = word.to_str().map(|text| text.replace(&format!("{{{name}}}"), value));
            *word = text.map_or(word.clone(), OsString::from);
        }
    }
    program
}

/// What a placeholder such as `BATCH_SIZE` or `SEQ_LEN` stands for.
fn axis_called(name: &str) -> Option<Axis> {
    match name.to_lowercase() {
        name if name.contains("batch") || ["bs", "mbs"].contains(&&*name) => Some(Axis::Batch),
        name if name.contains("len") || name.contains("seq") => Some(Axis::Length),
        _ => None,
    }
}
