//! Reads the header of a program, as the kernel does in `execve`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, OFlags};

use crate::path::{PATH_MAX, open_no_symlinks, open_path_fd, path_from_bytes};

/// The kernel's `BINPRM_BUF_SIZE`.
const HEADER_LENGTH: usize = 256;
/// `sizeof(Elf64_Phdr)`.
const PROGRAM_HEADER_LENGTH: usize = 56;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ProgramFormat {
    /// It has a `#!` line that names this interpreter.
    Script(PathBuf),
    /// A 64-bit ELF file that names this dynamic loader.
    Dynamic(PathBuf),
    /// A 32-bit ELF file for this processor.
    Compat32,
}

/// Returns `None` for a static program, and for a file that is unreadable or has another format.
pub(crate) fn read_program_format(real_path: &Path) -> Option<ProgramFormat> {
    let (file, header) = read_header(real_path)?;
    match &header[..] {
        [0x7f, b'E', b'L', b'F', libc::ELFCLASS32, ..] => {
            let machines: &[u16] = cfg_select! {
                target_arch = "x86_64" => &[libc::EM_386, libc::EM_X86_64],
                _ => &[libc::EM_ARM],
            };
            let machine = u16::from_le_bytes(get_field(&header, 18)?);
            machines.contains(&machine).then_some(ProgramFormat::Compat32)
        }
        [0x7f, b'E', b'L', b'F', libc::ELFCLASS64, ..] => {
            read_loader(&file, &header).map(ProgramFormat::Dynamic)
        }
        _ => parse_interpreter(&header).map(ProgramFormat::Script),
    }
}

/// Returns the interpreter in the `#!` line of the file at `real_path`.
pub(super) fn read_interpreter(real_path: &Path) -> Option<PathBuf> {
    parse_interpreter(&read_header(real_path)?.1)
}

fn read_header(real_path: &Path) -> Option<(File, Vec<u8>)> {
    open_path_fd(real_path).ok().filter(|(_, stat)| stat.file_type.is_file())?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(open_no_symlinks(CWD, real_path, flags).ok()?);
    read_bytes(&file, 0, HEADER_LENGTH).map(|header| (file, header))
}

fn parse_interpreter(header: &[u8]) -> Option<PathBuf> {
    let line = header.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let word = line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())?;
    Some(path_from_bytes(word).into())
}

/// Reads the `PT_INTERP` segment. The offsets are those of `Elf64_Ehdr` and `Elf64_Phdr`.
fn read_loader(file: &File, header: &[u8]) -> Option<PathBuf> {
    let table_offset = u64::from_le_bytes(get_field(header, 32)?);
    let entry_count = usize::from(u16::from_le_bytes(get_field(header, 56)?));
    let table = read_bytes(file, table_offset, entry_count * PROGRAM_HEADER_LENGTH)?;
    let mut entries = table.chunks(PROGRAM_HEADER_LENGTH);
    let entry = entries.find(|entry| entry.starts_with(&libc::PT_INTERP.to_le_bytes()))?;
    let segment = read_bytes(file, u64::from_le_bytes(get_field(entry, 8)?), PATH_MAX)?;
    Some(path_from_bytes(segment.split(|&byte| byte == 0).next()?).into())
}

fn read_bytes(file: &File, offset: u64, max_length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; max_length];
    let length = file.read_at(&mut bytes, offset).ok()?;
    bytes.truncate(length);
    Some(bytes)
}

fn get_field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
