//! Reads the ref that `HEAD` points to, in either ref storage format.
//! [reftable](https://git-scm.com/docs/reftable)

use std::path::Path;

use super::repository::Repository;
use crate::path::path_bytes;
use crate::policy::profile::builder::{read_bytes, read_text};

/// Returns `None` if `HEAD` is detached or cannot be read.
pub(super) fn read_head_target(repository: &Repository) -> Option<Vec<u8>> {
    let directory = repository.locate_worktree_refs();
    if repository.uses_reftable {
        return read_reftable_stack(&directory.join("reftable"));
    }
    let head = directory.join("HEAD");
    match head.read_link() {
        Ok(target) => Some(path_bytes(&target).into()),
        Err(_) => Some(read_bytes(&head)?.strip_prefix(b"ref:")?.trim_ascii().into()),
    }
}

fn read_reftable_stack(directory: &Path) -> Option<Vec<u8>> {
    let table_names = read_text(&directory.join("tables.list"))?;
    let mut tables = table_names.lines().rev().filter_map(|name| read_bytes(&directory.join(name)));
    tables.find_map(|table| find_head_record(&table))?
}

/// Returns the target in the table's record for `HEAD`, if it has one. Records are sorted by name,
/// so only a few other root refs can precede it.
fn find_head_record(table: &[u8]) -> Option<Option<Vec<u8>>> {
    let (header_size, hash_size) = match table.strip_prefix(b"REFT")?.first()? {
        1 => (24, 20),
        _ => (28, if table.get(24..28)? == b"s256" { 32 } else { 20 }),
    };
    let &[b'r', high, middle, low] = table.get(header_size..header_size + 4)? else { return None };
    // The first block's length includes the file header. It ends with its restart offsets.
    let block = table.get(..u32::from_be_bytes([0, high, middle, low]) as usize)?;
    let (block, restart_count) = block.split_last_chunk()?;
    let records_end =
        block.len().checked_sub(3 * usize::from(u16::from_be_bytes(*restart_count)))?;
    let mut records = block.get(header_size + 4..records_end)?;
    let mut name = Vec::<u8>::new();
    loop {
        name.truncate(take_varint(&mut records)?);
        let length_and_type = take_varint(&mut records)?;
        name.extend(records.split_off(..length_and_type >> 3)?);
        let _update_index = take_varint(&mut records)?;
        let (is_symbolic, value_size) = match length_and_type & 7 {
            3 => (true, take_varint(&mut records)?),
            hash_count => (false, hash_count * hash_size),
        };
        let value = records.split_off(..value_size)?;
        if name == b"HEAD" {
            return Some(is_symbolic.then(|| value.into()));
        }
    }
}

fn take_varint(input: &mut &[u8]) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = *input.split_off_first()?;
        value |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}
