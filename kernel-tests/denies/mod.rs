//! Denies and the broker.

mod absent_paths;
mod broker_isolation;
mod container;
mod copy_on_write;
mod devices;
mod differential;
mod editor_copies;
mod exceptions;
mod existing_paths;
mod explain;
mod filesystem_ioctls;
mod hard_links;
mod inherited_directories;
mod interrupts;
mod journal;
mod masks;
mod metadata;
mod misconfiguration;
mod older_kernels;
mod path_aliases;
mod protected_files;
mod races;
mod redactions;
mod shell_scripts;
mod tracked_files;
mod transparency;
