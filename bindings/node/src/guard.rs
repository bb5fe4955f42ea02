//! The functions behind `Guard`.

use std::fs::{File, Metadata};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::string::FromUtf8Error;
use std::time::UNIX_EPOCH;

use napi::bindgen_prelude::{AsyncTask, External};
use napi_derive::napi;
use pinfold::{Access, Guard, OpenOptions, Result};
use pinfold_bindings::{Text, encode_text, invalid_input};
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::handle::Handle;
use crate::reply::{Output, PoolTask, Reply, os_error, parse_json, run_now};
use crate::sandbox::run_with_sandbox;
use crate::sys::replace_fd;

/// The limit of `fs.readFile`.
const MAX_READ_SIZE: u64 = i32::MAX as u64;
/// V8's limit on the length of a string.
const MAX_TEXT_SIZE: u64 = (1 << 29) - 24;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Operation {
    Read(Text),
    ReadText(Text),
    Write(Text),
    WriteAtomic(Text),
    WriteWithFlags(Text, String, u32),
    Open(Text, String, u32),
    ReadDir(Text),
    Metadata(Text),
    SymlinkMetadata(Text),
    Exists(Text),
    ReadLink(Text),
    CreateDir(Text),
    CreateDirAll(Text),
    RemoveFile(Text),
    RemoveDir(Text),
    RemoveDirAll(Text),
    Rename(Text, Text),
    HardLink(Text, Text),
    Symlink(Text, Text),
    Check(Access, Text),
}

#[napi]
pub fn call_guard(
    sandbox: &External<Handle>,
    operation: String,
    data: Option<&[u8]>,
) -> AsyncTask<PoolTask> {
    let data = data.unwrap_or_default().to_vec();
    run_with_sandbox(sandbox, move |state| {
        run_operation(&state.get_guard()?, parse_json(&operation)?, &data)
    })
}

/// Makes the descriptor `number` refer to `file`, which an `open` operation returned.
#[napi]
pub fn assign_file(file: &External<Handle>, number: i32) -> Reply {
    run_now(|| {
        let result = replace_fd(number, file.get::<File>()?.as_fd());
        Ok(result.map_err(|error| os_error("create a file handle", None, error))?)
    })
}

fn run_operation(guard: &Guard, operation: Operation, data: &[u8]) -> Result<Output> {
    let open =
        |path: &Text, flags: &str, mode| guard.open_with(path, parse_flags(flags)?.mode(mode));
    Ok(match operation {
        Operation::Read(path) => read_file(guard, path.as_ref(), MAX_READ_SIZE)?.into(),
        Operation::ReadText(path) => {
            // Node.js decodes non-ASCII text several times as fast as Node-API does.
            let bytes = read_file(guard, path.as_ref(), MAX_TEXT_SIZE)?;
            if !bytes.is_ascii() {
                return Ok(bytes.into());
            }
            String::from_utf8(bytes).unwrap_or_else(FromUtf8Error::into_utf8_lossy).into()
        }
        Operation::Write(path) => guard.write(path, data)?.into(),
        Operation::WriteAtomic(path) => guard.write_atomic(path, data)?.into(),
        Operation::WriteWithFlags(path, flags, mode) => (open(&path, &flags, mode)?
            .write_all(data))
        .map_err(|error| os_error("write", Some(path.as_ref()), error))?
        .into(),
        Operation::Open(path, flags, mode) => Output::from_object(open(&path, &flags, mode)?),
        Operation::ReadDir(path) => list_directory(guard, path.as_ref())?.into(),
        Operation::Metadata(path) => describe_metadata(&guard.metadata(path)?).into(),
        Operation::SymlinkMetadata(path) => {
            describe_metadata(&guard.symlink_metadata(path)?).into()
        }
        Operation::Exists(path) => json!(guard.exists(path)?).into(),
        Operation::ReadLink(path) => encode_text(guard.read_link(path)?).into(),
        Operation::CreateDir(path) => guard.create_dir(path)?.into(),
        Operation::CreateDirAll(path) => guard.create_dir_all(path)?.into(),
        Operation::RemoveFile(path) => guard.remove_file(path)?.into(),
        Operation::RemoveDir(path) => guard.remove_dir(path)?.into(),
        Operation::RemoveDirAll(path) => guard.remove_dir_all(path)?.into(),
        Operation::Rename(from, to) => guard.rename(from, to)?.into(),
        Operation::HardLink(original, link) => guard.hard_link(original, link)?.into(),
        Operation::Symlink(target, link) => guard.symlink(target, link)?.into(),
        Operation::Check(access, path) => {
            let allowed = guard.check(access, path)?;
            json!({ "path": encode_text(allowed.path), "rule": allowed.rule }).into()
        }
    })
}

/// Parses the `flags` argument of `fs.open`.
fn parse_flags(flags: &str) -> Result<OpenOptions> {
    let mut options = OpenOptions::new();
    match flags.strip_suffix('+').unwrap_or(flags) {
        "r" => options.read(true),
        "w" => options.write(true).create(true).truncate(true),
        "wx" => options.write(true).create_new(true),
        "a" => options.append(true).create(true),
        "ax" => options.append(true).create_new(true),
        _ => {
            return Err(invalid_input(
                "`flags` must be r, w, wx, a or ax, with or without a final +",
            ));
        }
    };
    if flags.ends_with('+') {
        options.read(true).write(true);
    }
    Ok(options)
}

fn read_file(guard: &Guard, path: &Path, max_size: u64) -> Result<Vec<u8>> {
    let file = guard.open(path)?;
    let read_contents = || -> std::io::Result<Vec<u8>> {
        let (size, mut contents) = (file.metadata()?.len(), Vec::new());
        if size <= max_size {
            contents.try_reserve_exact(size as usize)?;
            // A device or a growing file can be longer than its size.
            (&file).take(max_size + 1).read_to_end(&mut contents)?;
        }
        match size.max(contents.len() as u64) > max_size {
            true => Err(Errno::FBIG.into()),
            false => Ok(contents),
        }
    };
    read_contents().map_err(|error| os_error("read", Some(path), error))
}

fn list_directory(guard: &Guard, path: &Path) -> Result<Value> {
    let describe_entry = |entry: pinfold::DirEntry| {
        let types = [
            ("file", entry.is_file()),
            ("directory", entry.is_dir()),
            ("symlink", entry.is_symlink()),
        ];
        let file_type = types.into_iter().find_map(|(name, is_match)| is_match.then_some(name));
        json!({ "name": encode_text(entry.file_name()), "type": file_type })
    };
    guard.read_dir(path)?.map(|entry| entry.map(describe_entry)).collect()
}

/// Returns the fields of `fs.Stats`.
fn describe_metadata(metadata: &Metadata) -> Value {
    let to_milliseconds =
        |seconds: i64, nanoseconds: i64| seconds as f64 * 1e3 + nanoseconds as f64 / 1e6;
    let birth_time = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let birth_time = birth_time.unwrap_or_default();
    json!({
        "dev": metadata.dev(),
        "mode": metadata.mode(),
        "nlink": metadata.nlink(),
        "uid": metadata.uid(),
        "gid": metadata.gid(),
        "rdev": metadata.rdev(),
        "blksize": metadata.blksize(),
        "ino": metadata.ino(),
        "size": metadata.size(),
        "blocks": metadata.blocks(),
        "atimeMs": to_milliseconds(metadata.atime(), metadata.atime_nsec()),
        "mtimeMs": to_milliseconds(metadata.mtime(), metadata.mtime_nsec()),
        "ctimeMs": to_milliseconds(metadata.ctime(), metadata.ctime_nsec()),
        "birthtimeMs": to_milliseconds(birth_time.as_secs() as i64, birth_time.subsec_nanos().into()),
    })
}
