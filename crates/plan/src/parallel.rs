//! Runs jobs side by side, as many as the machine has cores and RAM for.

use std::{
    iter,
    sync::{Mutex, mpsc},
    thread,
};

use vramscope_launch::{Error, Result, was_interrupted};
use vramscope_monitor::cgroup;
use vramscope_report::Bytes;

/// How many processes that each take this much RAM can run at once. It heeds the affinity and the cgroup's limits.
pub fn slots(ram_of_each: Bytes) -> usize {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    cores.min((cgroup::available_ram().0 / ram_of_each.0) as usize).max(1)
}

/// Does the jobs in up to `threads` threads, and calls `on_done` with how many are done. After an interrupt, no more
/// are begun.
pub fn side_by_side<Job: Sync, T: Send>(
    jobs: &[Job],
    threads: usize,
    work: impl Fn(&Job) -> Result<T> + Sync,
    mut on_done: impl FnMut(usize),
) -> Vec<Result<T>> {
    let waiting = Mutex::new(jobs.iter().enumerate());
    let next = || waiting.lock().ok()?.next().filter(|_| !was_interrupted());
    let mut results: Vec<_> = jobs.iter().map(|_| Err(Error::Interrupted)).collect();
    thread::scope(|scope| {
        let ((sender, done), work) = (mpsc::channel(), &work);
        for sender in iter::repeat_n(sender, threads) {
            scope.spawn(move || {
                iter::from_fn(next).for_each(|(index, job)| _ = sender.send((index, work(job))))
            });
        }
        for ((index, result), count) in done.into_iter().zip(1..) {
            results[index] = result;
            on_done(count);
        }
    });
    results
}
