//! The files that one side leaves for the other.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How the name of a scratch folder begins.
pub const SCRATCH_PREFIX: &str = "vramscope-";
/// In the scratch folder: the link to the Python package. A frame of vramscope's own is known by this name, in old
/// snapshots too.
pub const PACKAGE_LINK: &str = "vramscope_agent";
/// In the folder of the records. Each rank locks a file here for as long as it lives.
pub const RANKS_FOLDER: &str = "ranks";
/// In the folder of the records. Under `--world-size`, ranks that need each other meet here.
pub const WORLD_FOLDER: &str = "world";
/// In the scratch folder. It holds a [`LoginChange`] for each write that a refresh of the Hub's login made.
pub const LOGIN_FOLDER: &str = "login";
/// In the scratch folder. Under Landlock, the program sees the working directory below it.
pub const MIRROR_FOLDER: &str = "mirror";
/// In the scratch folder. MLflow keeps there what it would have sent to a server.
pub const MLFLOW_FOLDER: &str = "mlflow";
/// In the scratch folder. It holds new entries for the compile cache, and an empty file for each old one that was used.
pub const COMPILED_FOLDER: &str = "compiled";
/// In the network's folder. It has a file for each IP address, with a line for each name that led there.
pub const NAMES_FOLDER: &str = "names";
/// In the network's folder. `socket-INODE` has the `FILE:LINE` that is using a socket, and `process-PID` and
/// `request-PID` those at which a process last started another, and sent an HTTP request that is not a read.
pub const LINES_FOLDER: &str = "lines";
/// In the network's folder. It has a copy of each bundle of certificates that the run trusts.
pub const TRUSTED_FOLDER: &str = "trusted";
/// In the network's folder. A process on a card with no limit makes a file there, named by its id.
pub const UNLIMITED_FOLDER: &str = "unlimited";
/// In the network's folder: the certificate of the authority that lets the guard read HTTPS.
pub const AUTHORITY_FILE: &str = "authority.pem";
/// The modification time, in seconds since 1970, of a download that is whole and unchanged.
pub const DOWNLOAD_FINISHED: i64 = 1_000_000_000;

/// A step of a replay is three native `u64`s: one of these, a size or a block's number, and a stream.
pub const REPLAY_ALLOCATE: u64 = 0;
pub const REPLAY_FREE: u64 = 1;
pub const REPLAY_EMPTY_CACHE: u64 = 2;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub struct LoginChange {
    pub path: PathBuf,
    pub before: String,
    pub after: String,
}
