use std::{io, path::PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user's input is wrong. The message gives the fix.
    #[error("{0}")]
    Input(String),
    /// The interpreter or its packages cannot do the job. The message gives the fix.
    #[error("{0}")]
    Setup(String),
    #[error("{} is missing. Install vramscope again with `pip install`", .0.display())]
    NotInstalled(PathBuf),
    #[error(
        "this system offers no file guard, and a dry run would overwrite real checkpoints with zeros ({0}). \
         If the program writes nothing that matters, add --allow-writes"
    )]
    NoGuard(String),
    #[error(
        "this system cannot close the network, and a dry run could overwrite remote checkpoints with zeros \
         ({0}). If the program sends nothing that matters, add --allow-host '*', and drop any --offline"
    )]
    OpenNetwork(&'static str),
    #[error(
        "TMPDIR ({}) is full. A run keeps its records there, and a dry run all that it writes. Free some space, \
         or set TMPDIR to a folder on a larger disk",
        .0.display()
    )]
    FullScratch(PathBuf),
    #[error(transparent)]
    Internal(vramscope_judge::Bug),
    #[error("interrupted")]
    Interrupted,
    #[error("cannot {action}: {cause}")]
    Io { action: &'static str, cause: io::Error },
}

pub type Result<T> = std::result::Result<T, Error>;

pub trait Context<T> {
    /// Says what could not be done.
    fn to(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn to(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Io { action, cause: cause.into() })
    }
}
