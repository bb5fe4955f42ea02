//! Rust objects that JavaScript refers to.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;

use napi::bindgen_prelude::{AsyncTask, External};
use napi_derive::napi;
use pinfold::Result;
use pinfold_bindings::invalid_input;

use crate::reply::{PoolTask, run_in_pool};

pub(crate) type SharedObject = Arc<dyn Any + Send + Sync>;

/// A reference to an object, until it is closed or garbage collected. An operation in progress has
/// its own reference.
pub struct Handle {
    object: Cell<Option<SharedObject>>,
    owns_descriptors: bool,
}

/// The garbage collector cannot see descriptors. Reporting this much external memory for an object
/// that holds some makes it collect unreferenced ones after about a hundred.
const DESCRIPTOR_OWNER_SIZE: usize = 512 << 10;

/// A finalizer runs on the JavaScript thread, and closing an inotify descriptor or a pool of spares
/// takes milliseconds.
impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(object) = self.object.take().filter(|_| self.owns_descriptors) {
            // If no thread can be started, the closure is dropped here.
            let _ = std::thread::Builder::new().spawn(move || drop(object));
        }
    }
}

impl Handle {
    pub(crate) fn create_external(
        object: SharedObject,
        owns_descriptors: bool,
    ) -> External<Handle> {
        let handle = Handle { object: Cell::new(Some(object)), owns_descriptors };
        External::new_with_size_hint(
            handle,
            if owns_descriptors { DESCRIPTOR_OWNER_SIZE } else { 0 },
        )
    }

    pub(crate) fn get<T: Any + Send + Sync>(&self) -> Result<Arc<T>> {
        let object = self.object.take();
        self.object.set(object.clone());
        let object = object.ok_or_else(|| invalid_input("this object is closed"))?;
        object.downcast().map_err(|_| invalid_input("an argument has the wrong type"))
    }
}

/// Releases the object on the thread pool, because its destructor may block.
#[napi]
pub fn close_handle(handle: &External<Handle>) -> AsyncTask<PoolTask> {
    let object = handle.object.take();
    run_in_pool(move || {
        drop(object);
        Ok(())
    })
}
