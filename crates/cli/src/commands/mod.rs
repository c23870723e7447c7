pub mod bench;
pub mod doctor;
pub mod fit;
pub mod gpus;
pub mod run;
pub mod watch;
