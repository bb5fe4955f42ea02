//! Finds the loader and the shared libraries that the stage's executable needs.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::{PinnedProgram, STAGE_FLAG};
use crate::error::{Context, HostError, Result};
use crate::escape::printable;
use crate::path::proc_fd_path;
use crate::sys::process::list_loaded_libraries;
use crate::sys::spawn::{Executable, Spawn};

/// Follows [`STAGE_FLAG`] to make a helper call [`print_loaded_libraries`].
pub(crate) const LIST_LIBRARIES_ROLE: &str = "libraries";
const END_OF_LIST: &[u8] = b"end";
/// Bounds the output of a program that is not a helper.
const MAX_LIST_SIZE: u64 = 1 << 20;

/// Writes each library's path and a NUL to stdout, and then [`END_OF_LIST`].
pub(crate) fn print_loaded_libraries() -> io::Result<()> {
    let libraries = list_loaded_libraries();
    let paths = libraries.iter().map(|path| path.as_os_str().as_bytes());
    io::stdout().write_all(&paths.chain([END_OF_LIST]).collect::<Vec<_>>().join(&0))?;
    io::stdout().flush()
}

/// Returns the libraries of `helper`. A dynamically linked helper is started to list them, with an
/// empty environment, as its stages are.
pub(super) fn list_helper_libraries(
    helper: &PinnedProgram,
    dev_null: BorrowedFd,
) -> Result<Vec<PathBuf>> {
    if is_statically_linked(helper) == Some(true) {
        return Ok(Vec::new());
    }
    let (reader, writer) = io::pipe().context("create a pipe")?;
    let argv: Vec<_> =
        ["pinfold", STAGE_FLAG, LIST_LIBRARIES_ROLE].into_iter().flat_map(CString::new).collect();
    let fds = vec![(dev_null, 0), (writer.as_fd(), 1), (dev_null, 2)];
    let process = Spawn { argv: &argv, fds, ..Spawn::default() }
        .start(Executable::Pinned(helper.fd.as_fd()))
        .map_err(|(_, errno)| errno)
        .path_context("start the helper", &helper.path)?;
    drop(writer);
    let mut output = Vec::new();
    let result = reader.take(MAX_LIST_SIZE).read_to_end(&mut output);
    process.reap();
    result.path_context("list the libraries of", &helper.path)?;
    let mut paths = output.split(|&byte| byte == 0);
    if paths.next_back() != Some(END_OF_LIST) {
        let cause = format!("the helper {} did not list its libraries", printable(&helper.path));
        let hint = "use the pinfold or pinfold-stage executable of this version as the helper";
        return Err(HostError::new(cause, hint).into());
    }
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).collect())
}

/// Whether `program` has no `PT_INTERP` segment. Returns `None` unless it is a readable 64-bit ELF
/// file. See elf(5) for the offsets.
fn is_statically_linked(program: &PinnedProgram) -> Option<bool> {
    let file = File::open(proc_fd_path(&program.fd)).ok()?;
    let mut header = [0; size_of::<libc::Elf64_Ehdr>()];
    file.read_exact_at(&mut header, 0).ok()?;
    header.starts_with(b"\x7fELF\x02").then_some(())?;
    let table_offset = u64::from_ne_bytes(*header[32..].first_chunk()?);
    let segment_count = u16::from_ne_bytes(*header[56..].first_chunk()?);
    let mut segments = vec![[0; size_of::<libc::Elf64_Phdr>()]; segment_count.into()];
    file.read_exact_at(segments.as_flattened_mut(), table_offset).ok()?;
    Some(!segments.iter().any(|segment| segment.starts_with(&libc::PT_INTERP.to_ne_bytes())))
}
