//! Whose code a Python file holds, which decides the lines that a report names.
//!
//! A report names the innermost line of the user's own code, or else the innermost line of a library.

use vramscope_report::Line;

/// Packages that are on almost every stack.
const INTERNAL_PACKAGES: [&str; 3] = ["torch/", "triton/", "vramscope/"];
/// How to recognise torch and the agent where they are not installed in `site-packages`.
const INTERNAL_FOLDERS: [&str; 7] = [
    "/torch/nn/",
    "/torch/optim/",
    "/torch/autograd/",
    "/torch/utils/",
    "/torch/cuda/",
    "/torch/_",
    "/vramscope_agent/",
];
/// The console scripts that pip, uv and conda write are no longer than this.
const CONSOLE_SCRIPT_LINES: u32 = 14;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    User,
    /// An installed package, or the console script that starts one.
    Library,
    /// A file that `torch.compile` wrote. It is never named, since nobody can act on it.
    Compiler,
    /// torch, Triton, the standard library and vramscope. They are never named either.
    Internal,
}

impl Owner {
    /// Judges a file by its path. That does not show a console script: see [`Owner::of_frame`] and
    /// [`is_console_script`].
    pub fn of(file: &str) -> Self {
        let path = file.replace('\\', "/");
        if is_from_inductor(&path) {
            return Self::Compiler;
        }
        let module = import_path(&path);
        if module.len() < path.len() {
            let is_internal = INTERNAL_PACKAGES.iter().any(|package| module.starts_with(package));
            return if is_internal { Self::Internal } else { Self::Library };
        }
        let is_interactive = matches!(file, "<string>" | "<stdin>") || file.starts_with("<ipython");
        let is_synthetic = file.starts_with('<') && !is_interactive;
        let is_standard = path.contains("/lib/python3.") || (file.contains('\\') && path.contains("/Lib/"));
        if is_synthetic || is_standard || INTERNAL_FOLDERS.iter().any(|folder| path.contains(folder)) {
            Self::Internal
        } else {
            Self::User
        }
    }

    /// Judges a frame of a snapshot or a log, whose files may be on another machine. One of the first lines of
    /// a file in `bin` that has no extension is taken for a console script's.
    pub fn of_frame(file: &str, line: u32) -> Self {
        let is_in_bin = file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['/', '.']));
        match Self::of(file) {
            Self::User if is_in_bin && line <= CONSOLE_SCRIPT_LINES => Self::Library,
            owner => owner,
        }
    }
}

/// Inductor names a file `c` and a hash of 51 characters, and keeps it in a folder named after the first two.
fn is_from_inductor(path: &str) -> bool {
    let mut parts = path.rsplit('/');
    let hash = parts.next().and_then(|name| name.strip_prefix('c')?.strip_suffix(".py"));
    hash.is_some_and(|hash| hash.len() == 51 && hash.get(..2) == parts.next())
}

/// Whether source is what an installer writes for a command: it imports a function and exits with its result.
pub fn is_console_script(source: &str) -> bool {
    // The quotes are those of the shell lines that replace a `#!` whose path is too long.
    const STATEMENTS: [&str; 8] = ["#", "'", "import ", "from ", "if ", "elif ", "sys.argv[0]", "sys.exit("];
    let is_usual = |line: &str| line.is_empty() || STATEMENTS.iter().any(|start| line.starts_with(start));
    let is_from_setuptools = source.contains("# EASY-INSTALL-ENTRY-SCRIPT");
    is_from_setuptools || (source.contains("sys.exit(") && source.lines().map(str::trim).all(is_usual))
}

/// An installed file by its path from the package's name on. Any other is left as it is.
pub fn import_path(file: &str) -> &str {
    let after = |folder| file.rsplit_once(folder).and_then(|(_, rest)| rest.strip_prefix(['/', '\\']));
    // Unsloth writes its own copies of other libraries into the working directory.
    ["site-packages", "dist-packages", "unsloth_compiled_cache"].into_iter().find_map(after).unwrap_or(file)
}

/// Reads a line of a traceback, such as `File "train.py", line 7, in main`.
pub fn traceback_line(text: &str) -> Option<Line> {
    let (_, rest) = text.split_once("File \"")?;
    let (file, rest) = rest.split_once("\", line ")?;
    let digits = rest.split(|character: char| !character.is_ascii_digit()).next()?;
    Some(Line { file: file.into(), line: digits.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_told_apart_by_where_they_live() {
        for (file, expected) in [
            ("/home/a/train.py", Owner::User),
            (r"C:\project\train.py", Owner::User),
            ("<string>", Owner::User),
            ("/usr/lib/python3.12/site-packages/peft/lora.py", Owner::Library),
            ("/usr/lib/python3.12/site-packages/torchvision/resnet.py", Owner::Library),
            (r"C:\env\Lib\site-packages\torch\nn\linear.py", Owner::Internal),
            ("/src/pytorch/torch/nn/linear.py", Owner::Internal),
            ("/usr/lib/python3.12/contextlib.py", Owner::Internal),
            ("/tmp/cache/4r/c4rvhstns2yj6hhjz35vqihzk5ukhl5ve6oxm2jxkncbk3jxigo6.py", Owner::Compiler),
            ("<frozen runpy>", Owner::Internal),
        ] {
            assert_eq!(Owner::of(file), expected, "{file}");
        }
    }

    #[test]
    fn a_long_script_in_bin_is_the_users() {
        assert_eq!(Owner::of_frame("/opt/conda/bin/llamafactory-cli", 8), Owner::Library);
        assert_eq!(Owner::of_frame("/home/a/bin/train", 80), Owner::User);
        assert_eq!(Owner::of_frame("/home/a/bin/train.py", 8), Owner::User);
    }

    #[test]
    fn a_console_script_does_nothing_but_call_its_function() {
        let from_uv = r#"#!/bin/sh
            '''exec' '/a b/python' "$0" "$@"
            ' '''
            import sys
            from tool.cli import main
            if __name__ == "__main__":
                if sys.argv[0].endswith("-script.pyw"):
                    sys.argv[0] = sys.argv[0][:-11]
                elif sys.argv[0].endswith(".exe"):
                    sys.argv[0] = sys.argv[0][:-4]
                sys.exit(main())
        "#;
        assert!(is_console_script(from_uv));
        assert!(!is_console_script("import sys, tool\nmodel = tool.load()\nsys.exit(model.train())\n"));
    }
}
