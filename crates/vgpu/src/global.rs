//! State that all the threads of the process share, and what becomes of it in a forked child.

use std::sync::{
    Mutex, MutexGuard, OnceLock, PoisonError,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::error::{Error, Result};

static IS_BARRED: AtomicBool = AtomicBool::new(false);

/// Makes every [`Global`] fail in the children that are forked from here on, as CUDA does once it has started.
/// A child would otherwise wait for ever for a lock that another of its parent's threads held.
pub fn bar_children() {
    extern "C" fn in_child() {
        IS_BARRED.store(true, Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

/// A value behind a lock, made when it is first needed.
pub struct Global<T>(OnceLock<Mutex<T>>);

impl<T> Global<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, T>>
    where
        T: Default,
    {
        self.lock_or_make(T::default)
    }

    pub fn lock_or_make(&self, make: impl FnOnce() -> T) -> Result<MutexGuard<'_, T>> {
        if IS_BARRED.load(Relaxed) {
            return Err(Error::NotInitialized);
        }
        Ok(self.0.get_or_init(|| Mutex::new(make())).lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn lock_if_made(&self) -> Option<MutexGuard<'_, T>> {
        let made = self.0.get().filter(|_| !IS_BARRED.load(Relaxed))?;
        Some(made.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
