//! Hard links. The kernel keeps no index from an inode to its paths, so they are found by a scan.

mod copy;
mod counter;
mod index;
mod scanner;

pub(crate) use copy::replace_with_copy;
pub(crate) use counter::LinkCounter;
pub(crate) use index::DeniedFileIndex;
pub(crate) use scanner::Scanner;
#[cfg(feature = "landlock")]
pub(crate) use scanner::list_scan_roots;
