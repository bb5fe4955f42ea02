//! State that stays valid when the engine forks without an exec, as Python's `multiprocessing` does.
//!
//! The child has a copy of each lock, which may be held, but none of the other threads. It also
//! shares each open file description, with its offset and its `flock`. So the child never uses or
//! drops such state of its parent, and creates its own.

// `sys` itself needs the `landlock` feature.
#[path = "sys/atfork.rs"]
mod atfork;

use std::convert::Infallible;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};

use once_cell::race::OnceBox;

/// Identifies the process in which a value was created.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner(u64);

impl Owner {
    pub(crate) fn current() -> Owner {
        Owner(atfork::get_generation())
    }

    /// Returns `false` in a forked child of the owner.
    pub(crate) fn is_current(self) -> bool {
        self.0 == atfork::get_generation()
    }

    /// Fails in a forked child of the owner.
    #[cfg(feature = "landlock")]
    pub(crate) fn require_current(self) -> std::io::Result<()> {
        let reason = "it belongs to the process from which this one was forked";
        self.is_current().then_some(()).ok_or_else(|| std::io::Error::other(reason))
    }
}

/// One value for each process, created on first use. An ancestor's value is leaked.
#[derive(Debug)]
pub(crate) struct ProcessLocal<T>(OnceBox<Slot<T>>);

#[derive(Debug)]
struct Slot<T> {
    owner: Owner,
    /// `None` only during the drop.
    value: Option<T>,
    descendant: ProcessLocal<T>,
}

impl<T> Slot<T> {
    fn new(value: T) -> Box<Slot<T>> {
        let (owner, descendant) = (Owner::current(), ProcessLocal::new());
        Box::new(Slot { owner, value: Some(value), descendant })
    }

    fn value(&self) -> &T {
        self.value.as_ref().expect("a slot has a value until it is dropped")
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            std::mem::forget(self.value.take());
        }
    }
}

impl<T> ProcessLocal<T> {
    pub(crate) const fn new() -> ProcessLocal<T> {
        ProcessLocal(OnceBox::new())
    }

    pub(crate) fn with_value(value: T) -> ProcessLocal<T> {
        ProcessLocal(OnceBox::with_value(Slot::new(value)))
    }

    /// Returns this process's value. `create` receives that of the nearest ancestor that has one.
    /// If several threads call `create` at once, one result is kept.
    pub(crate) fn get_or_try_init<E>(
        &self,
        create: impl FnOnce(Option<&T>) -> Result<T, E>,
    ) -> Result<&T, E> {
        let (mut cell, mut inherited) = (&self.0, None);
        while let Some(slot) = cell.get() {
            if slot.owner.is_current() {
                return Ok(slot.value());
            }
            (cell, inherited) = (&slot.descendant.0, Some(slot.value()));
        }
        cell.get_or_try_init(|| create(inherited).map(Slot::new)).map(Slot::value)
    }

    pub(crate) fn get(&self) -> &T
    where
        T: Default,
    {
        let Ok(value) = self.get_or_try_init(|_| Ok::<_, Infallible>(T::default()));
        value
    }
}

impl<T> Default for ProcessLocal<T> {
    fn default() -> ProcessLocal<T> {
        ProcessLocal::new()
    }
}

/// Like [`std::sync::OnceLock`], but a forked child does not wait for an initialization that was in
/// progress in its parent.
#[derive(Debug)]
pub(crate) struct OnceLock<T> {
    value: OnceBox<T>,
    initialization_lock: ProcessLocal<Mutex<()>>,
}

impl<T> OnceLock<T> {
    pub(crate) const fn new() -> OnceLock<T> {
        OnceLock { value: OnceBox::new(), initialization_lock: ProcessLocal::new() }
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.value.get()
    }

    pub(crate) fn set(&self, value: T) -> Result<(), T> {
        self.value.set(Box::new(value)).map_err(|value| *value)
    }

    pub(crate) fn get_or_init(&self, create: impl FnOnce() -> T) -> &T {
        self.get().unwrap_or_else(|| {
            let _guard =
                self.initialization_lock.get().lock().unwrap_or_else(PoisonError::into_inner);
            self.value.get_or_init(|| Box::new(create()))
        })
    }
}

impl<T> Default for OnceLock<T> {
    fn default() -> OnceLock<T> {
        OnceLock::new()
    }
}

impl<T: Clone> Clone for OnceLock<T> {
    fn clone(&self) -> OnceLock<T> {
        OnceLock { value: self.value.clone(), initialization_lock: ProcessLocal::new() }
    }
}

/// A descriptor that a forked child cannot hold open, so that it closes when this process closes it
/// or dies. In the child, every operation on it fails.
#[derive(Debug)]
pub(crate) struct CloseOnFork<T: AsRawFd> {
    inner: T,
    owner: Option<Owner>,
}

#[cfg_attr(not(feature = "landlock"), expect(dead_code))]
impl<T: AsRawFd> CloseOnFork<T> {
    pub(crate) fn new(inner: T) -> CloseOnFork<T> {
        let owner = Some(Owner::current());
        atfork::set_close_on_fork(inner.as_raw_fd(), true);
        CloseOnFork { inner, owner }
    }

    /// Wraps a descriptor that a forked child does inherit.
    pub(crate) fn disabled(inner: T) -> CloseOnFork<T> {
        CloseOnFork { inner, owner: None }
    }
}

impl<T: AsRawFd> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if self.owner.is_some_and(Owner::is_current) {
            atfork::set_close_on_fork(self.inner.as_raw_fd(), false);
        }
    }
}
