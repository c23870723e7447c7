//! Reads the frames of IPython's tracebacks.

use std::sync::LazyLock;

use regex::Regex;
use vramscope_diagnose::logs::regex;
use vramscope_report::Line;

/// The heading of a frame. From IPython 8 it may have the line too.
static HEADING: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"^\s*(?:File\s+)?(\S.*?\.py|<ipython-input-[^>]*>|(?:Cell|Input) In ?\[[0-9]+\])(?::([0-9]+),| in |, (?:line ([0-9]+)|in ))",
    )
});
/// Otherwise an arrow marks it, among the lines around.
static ARROW: LazyLock<Regex> = LazyLock::new(|| regex(r"^\s*-*> *([0-9]+) "));

#[derive(Default)]
pub struct NotebookTraceback {
    /// That of the last heading, until its line has come.
    file: Option<String>,
}

impl NotebookTraceback {
    /// Takes the next line of a log, and gives the frame that it completes.
    pub fn frame(&mut self, text: &str) -> Option<Line> {
        // Most lines of a log are neither.
        let may_be_heading = text.contains(" in ") || text.contains("In[") || text.contains(".py:");
        let number = if let Some(heading) = may_be_heading.then(|| HEADING.captures(text)).flatten() {
            self.file = Some(heading[1].into());
            heading.get(2).or(heading.get(3))?
        } else {
            self.file.as_ref().and_then(|_| ARROW.captures(text))?.get(1)?
        };
        Some(Line { line: number.as_str().parse().ok()?, file: self.file.take()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frames_of_ipython_7_and_8_are_read() {
        let log = "<ipython-input-3-ab12> in <module>\n      6 a = 1\n----> 7 fit(a)\n\
                   /lib/tool/a.py in fit(a)\n--> 145 go()\n\
                   Input In [2], in <cell line: 4>()\n----> 4 fit(a)\n\
                   Cell In[5], line 9\n----> 9 fit(a)\n\
                   File ~/my code/b.py:1736, in Module.go(self)\n-> 1736 return go()\n\
                   Saved a.py in 3 s";
        let mut traceback = NotebookTraceback::default();
        let frames = Vec::from_iter(log.lines().filter_map(|line| Some(traceback.frame(line)?.to_string())));
        let expected = [
            "<ipython-input-3-ab12>:7",
            "/lib/tool/a.py:145",
            "Input In [2]:4",
            "Cell In[5]:9",
            "~/my code/b.py:1736",
        ];
        assert_eq!(frames, expected);
    }
}
