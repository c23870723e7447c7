//! Decides how a run ended, from what each of its processes did. A launcher's exit status can fail a run,
//! but a status of 0 proves nothing.

use vramscope_protocol::journal::Failure;

use crate::process::{End, Process};

/// How the command ended.
#[derive(Clone, Debug)]
pub struct Ending {
    pub exit_code: i32,
    pub stop: Option<Stop>,
}

/// Why vramscope ended it.
#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    Interrupt,
    Time,
    HostMemory,
    /// These commands were waiting for what would never come.
    Idle(Vec<String>),
}

impl Ending {
    pub fn by_itself(exit_code: i32) -> Self {
        Self { exit_code, stop: None }
    }
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// With each sign that some of the work was not done.
    Finished(Vec<String>),
    OutOfMemory,
    Interrupted,
    Failed(String),
    /// Only the command's exit status says that something went wrong.
    Unexplained,
}

/// How near a fault is to the root of a failure, nearest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Blame {
    Error,
    Status,
    Kill,
    /// What happens to a process when another has gone.
    Consequence,
    /// Another process, or vramscope, ended it.
    Termination,
}

struct Fault {
    blame: Blame,
    /// When its process began and ended.
    began: u64,
    at: u64,
    out_of_memory: bool,
    message: String,
}

pub fn decide(processes: &[Process], ending: &Ending) -> Outcome {
    match ending.stop {
        Some(Stop::Interrupt) => return Outcome::Interrupted,
        Some(Stop::Time) => return Outcome::Failed("it took too long".into()),
        Some(Stop::HostMemory) => return Outcome::Failed("it took too much of this machine's RAM".into()),
        Some(Stop::Idle(_)) | None => {}
    }
    let (on_gpu, others): (Vec<_>, Vec<_>) = processes.iter().partition(|process| process.used_gpu);
    let was_stopped = processes.iter().any(|process| process.stopped);
    let has_failed = ending.exit_code != 0 && !was_stopped;
    let faults = |processes: &[&Process], is_alone: bool| -> Vec<Fault> {
        let all = processes.iter().filter_map(|process| fault(process, is_alone, ending));
        all.filter(|fault| !was_stopped || fault.blame < Blame::Consequence).collect()
    };

    let mut decisive = faults(&on_gpu, on_gpu.len() == 1 && others.iter().all(|other| other.rank.is_none()));
    // A process that never reached the GPU may have been of no importance, unless it was a rank or led them.
    let is_rank = |process: &&Process| process.is_engine || (process.rank.is_some() && !process.is_one_liner);
    let (ranks, non_ranks): (Vec<_>, Vec<_>) = others.into_iter().partition(is_rank);
    decisive.extend(faults(&ranks, false));
    let incidental = faults(&non_ranks, true);
    let skipped_it_all = on_gpu.iter().any(|process| process.ran_out && process.undone.is_some());
    if skipped_it_all || decisive.iter().chain(&incidental).any(|fault| fault.out_of_memory) {
        return Outcome::OutOfMemory;
    }
    let root = |faults: Vec<Fault>| faults.into_iter().min_by_key(|fault| (fault.blame, fault.at));
    if let Some(fault) = root(decisive).or(root(incidental).filter(|_| has_failed || on_gpu.is_empty())) {
        let follows_a_stop = processes.iter().any(|it| it.stopped && it.life.end < fault.began);
        let hint = ". --steps had stopped an earlier process, before it could save anything";
        return Outcome::Failed(if follows_a_stop {
            trimmed(&fault.message).to_owned() + hint
        } else {
            fault.message
        });
    } else if has_failed {
        return Outcome::Unexplained;
    }

    let scripts: Vec<_> = non_ranks.into_iter().filter(|process| !process.is_one_liner).collect();
    let early = faults(&scripts, true).into_iter().map(|Fault { message, .. }| {
        format!(
            "One of its processes failed before it used the GPU, and is not counted: {}.",
            trimmed(&message)
        )
    });
    let given_up = on_gpu.iter().filter_map(|process| process.last_error.as_ref()).map(|error| {
        format!(
            "It caught an error and used the GPU no more, so work may be left: {}.",
            trimmed(&error.message)
        )
    });
    // One process may only prepare what the next one runs.
    let undone = on_gpu.iter().max_by_key(|process| process.life.end).and_then(|last| last.undone.clone());
    let undone =
        undone.map(|work| if on_gpu.len() > 1 { format!("In its last process: {work}") } else { work });
    Outcome::Finished(early.chain(given_up).chain(undone).collect())
}

fn fault(process: &Process, is_alone: bool, ending: &Ending) -> Option<Fault> {
    let who = match process.rank {
        _ if is_alone => "it".into(),
        Some(rank) => format!("rank {rank}"),
        None if process.is_engine => "the engine".into(),
        None => "one of its processes".into(),
    };
    let (began, at) = (process.life.start, process.life.end);
    let from_error = |Failure { message, out_of_memory, follows, .. }: &Failure| Fault {
        blame: if *follows { Blame::Consequence } else { Blame::Error },
        began,
        at,
        out_of_memory: *out_of_memory,
        message: if is_alone { message.clone() } else { format!("in {who}, {message}") },
    };
    let is_fatal = |error: &&Failure| error.out_of_memory || process.end != End::Exited(0);
    let errors = process.failures.iter().chain(process.last_error.iter().filter(is_fatal));
    if let Some(fault) = errors.map(from_error).min_by_key(|fault| (!fault.out_of_memory, fault.blame)) {
        return Some(fault);
    }

    let (blame, message) = match process.end {
        _ if process.stopped => return None,
        End::Exited(0) => return None,
        End::Terminated if process.is_daemon => return None,
        End::Exited(status) => (Blame::Status, format!("{who} ended with status {status}")),
        _ if ending.stop.is_some() => (Blame::Termination, format!("{who} lay idle, and was ended")),
        End::Terminated => (Blame::Termination, format!("{who} was ended by SIGTERM")),
        End::Missing if is_alone && ending.exit_code > 128 => (Blame::Kill, describe_exit(ending.exit_code)),
        End::Missing => (Blame::Kill, format!("{who} was killed, or crashed in native code")),
    };
    // A program may catch the error, and then exit with a status of its own or abort.
    Some(Fault { blame, began, at, out_of_memory: process.ran_out && blame < Blame::Consequence, message })
}

fn trimmed(message: &str) -> &str {
    message.trim_end_matches('.')
}

pub fn describe_exit(code: i32) -> String {
    match signal_hook::low_level::signal_name(code - 128) {
        Some(signal) => format!("it was ended by {signal}"),
        None => format!("it ended with status {code}"),
    }
}

#[cfg(test)]
mod tests {
    use super::{End::*, *};

    fn on_gpu(end: End) -> Process {
        Process { used_gpu: true, end, ..Process::default() }
    }

    fn rank(rank: u32, end: End) -> Process {
        Process { rank: Some(rank), ..on_gpu(end) }
    }

    fn host() -> Process {
        Process { end: Exited(1), ..Process::default() }
    }

    fn error(message: &str) -> Failure {
        let (out_of_memory, follows) =
            (message == "OOM", message.contains("peer") || message.contains("Child"));
        Failure { message: message.into(), out_of_memory, follows, ..Failure::default() }
    }

    impl Process {
        fn raising(self, message: &str) -> Self {
            Self { failures: vec![error(message)], ..self }
        }

        fn catching(self, message: &str) -> Self {
            Self { last_error: Some(error(message)), ..self }
        }
    }

    #[test]
    fn every_process_counts() {
        let failed = |message: &str| Outcome::Failed(message.into());
        let finished = || Outcome::Finished(Vec::new());
        let stopped = |process| Process { stopped: true, ..process };
        let ran_out = |process| Process { ran_out: true, ..process };
        let idle = || Process { undone: Some("No step.".into()), ..on_gpu(Exited(0)) };
        let launcher = || host().raising("ChildFailedError");
        let table = [
            ("a clean end", vec![on_gpu(Exited(0))], 0, finished()),
            ("an error behind tee", vec![on_gpu(Exited(1)).raising("KeyError")], 0, failed("KeyError")),
            ("an error in a thread", vec![on_gpu(Exited(0)).raising("KeyError")], 0, failed("KeyError")),
            ("running out behind tee", vec![on_gpu(Exited(1)).raising("OOM")], 0, Outcome::OutOfMemory),
            ("a status behind tee", vec![on_gpu(Exited(7))], 0, failed("it ended with status 7")),
            ("a kill", vec![on_gpu(Missing)], 137, failed("it was ended by SIGKILL")),
            (
                "a kill behind tee",
                vec![on_gpu(Missing)],
                0,
                failed("it was killed, or crashed in native code"),
            ),
            ("a timeout behind tee", vec![on_gpu(Terminated)], 0, failed("it was ended by SIGTERM")),
            ("a pool's worker", vec![Process { is_daemon: true, ..on_gpu(Terminated) }], 0, finished()),
            ("an error that is printed", vec![on_gpu(Exited(1)).catching("KeyError")], 1, failed("KeyError")),
            ("giving up quietly", vec![on_gpu(Exited(0)).catching("OOM")], 0, Outcome::OutOfMemory),
            ("running out and going on", vec![ran_out(on_gpu(Exited(0)))], 0, finished()),
            ("running out and exiting", vec![ran_out(on_gpu(Exited(2)))], 2, Outcome::OutOfMemory),
            ("running out at every step", vec![ran_out(idle())], 0, Outcome::OutOfMemory),
            ("nothing left to train", vec![idle()], 0, Outcome::Finished(vec!["No step.".into()])),
            ("a later command fails", vec![ran_out(on_gpu(Exited(0)))], 1, Outcome::Unexplained),
            ("an error before the GPU", vec![host().raising("ImportError")], 0, failed("ImportError")),
            (
                "one rank's error",
                vec![rank(0, Terminated), rank(1, Exited(1)).raising("ValueError"), launcher()],
                1,
                failed("in rank 1, ValueError"),
            ),
            (
                "one rank is killed",
                vec![rank(0, Exited(1)).raising("lost its peer"), rank(1, Missing), launcher()],
                1,
                failed("rank 1 was killed, or crashed in native code"),
            ),
            (
                "a rank fails before the GPU",
                vec![rank(0, Exited(0)), Process { rank: Some(1), ..host().raising("OSError") }],
                0,
                failed("in rank 1, OSError"),
            ),
            (
                "an engine fails, and its ranks are killed",
                vec![
                    rank(0, Missing),
                    rank(1, Missing),
                    Process { is_engine: true, ..host().raising("KeyError") },
                ],
                1,
                failed("in the engine, KeyError"),
            ),
            (
                "a launcher takes a stop for a failure",
                vec![stopped(rank(0, Exited(0))), rank(1, Terminated), launcher()],
                1,
                finished(),
            ),
            (
                "a stop excuses no later error",
                vec![stopped(on_gpu(Exited(0))), on_gpu(Exited(1)).raising("KeyError")],
                0,
                failed("in one of its processes, KeyError"),
            ),
            (
                "an import is tried",
                vec![Process { is_one_liner: true, ..host().raising("ImportError") }, on_gpu(Exited(0))],
                0,
                finished(),
            ),
        ];
        for (case, processes, exit_code, expected) in table {
            assert_eq!(decide(&processes, &Ending::by_itself(exit_code)), expected, "{case}");
        }
    }

    #[test]
    fn work_that_may_be_left_undone_is_flagged() {
        let processes = [on_gpu(Exited(0)).catching("KeyError"), host().raising("ImportError")];
        let Outcome::Finished(reasons) = decide(&processes, &Ending::by_itself(0)) else { panic!() };
        assert!(reasons[0].ends_with("ImportError.") && reasons[1].ends_with("KeyError."), "{reasons:?}");
    }

    #[test]
    fn a_process_that_was_ended_for_waiting_is_not_the_cause() {
        let ending = Ending { exit_code: 137, stop: Some(Stop::Idle(Vec::new())) };
        let processes = [rank(0, Missing), rank(1, Exited(3))];
        assert_eq!(decide(&processes, &ending), Outcome::Failed("rank 1 ended with status 3".into()));
    }
}
