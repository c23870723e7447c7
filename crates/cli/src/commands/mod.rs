pub mod bench;
pub mod diff;
pub mod doctor;
pub mod explain;
pub mod fit;
pub mod gpus;
pub mod run;
pub mod watch;
