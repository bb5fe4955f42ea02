import { Stats } from "node:fs";
import { type FileHandle, open } from "node:fs/promises";
import { OsError, PolicyError } from "./errors.ts";
import {
  encodeJson,
  type OsString,
  type PathLike,
  rejectUnknownOptions,
  requireObject,
  toBytes,
} from "./json.ts";
import { addon, checkReply, decodeReply, type Handle, type Reply } from "./native.ts";
import type { Access } from "./policy.ts";

export type OpenFlags = `${"r" | "w" | "wx" | "a" | "ax"}${"" | "+"}`;

export interface WriteOptions {
  encoding?: BufferEncoding | undefined;
  flag?: OpenFlags | undefined;
  /** The mode of a new file, before the umask. */
  mode?: number | undefined;
}

/** A directory entry, like `fs.Dirent`. */
export interface DirectoryEntry {
  name: OsString;
  isFile(): boolean;
  isDirectory(): boolean;
  isSymbolicLink(): boolean;
}

type Data = string | ArrayBufferView;

const DEFAULT_FILE_MODE = 0o666;

/**
 * File access under a policy, in the manner of `node:fs/promises`. Each method checks the file that
 * its path resolves to and operates on that file, so a symlink cannot redirect it. A relative path
 * starts at the policy's `cwd`. An access that the policy refuses rejects with a `DeniedError`.
 */
export class Guard {
  readonly #sandbox: Handle;

  /** @internal */
  constructor(sandbox: Handle) {
    this.#sandbox = sandbox;
  }

  async #call(operation: object, data?: Uint8Array): Promise<Reply> {
    return checkReply(await addon.callGuard(this.#sandbox, encodeJson(operation), data));
  }

  /** Reads a file of less than 2 GiB. */
  readFile(path: PathLike, options?: { encoding?: null | undefined } | null): Promise<Buffer>;
  readFile(path: PathLike, options: BufferEncoding | { encoding: BufferEncoding }): Promise<string>;
  async readFile(
    path: PathLike,
    options?: BufferEncoding | { encoding?: BufferEncoding | null | undefined } | null,
  ): Promise<string | Buffer> {
    const { encoding, ...rest } = expandEncoding(options);
    rejectUnknownOptions(rest);
    if (encoding === "utf8" || encoding === "utf-8") {
      // The addon returns ASCII as `text`, which saves a copy.
      const { text, bytes } = await this.#call({ readText: path });
      return text ?? bytes.toString();
    }
    const { bytes } = await this.#call({ read: path });
    return encoding ? bytes.toString(encoding) : bytes;
  }

  /** Writes a file in place. */
  async writeFile(
    path: PathLike,
    data: Data,
    options?: BufferEncoding | WriteOptions,
  ): Promise<void> {
    const { encoding, flag = "w", mode = DEFAULT_FILE_MODE, ...rest } = expandEncoding(options);
    rejectUnknownOptions(rest);
    const isPlainWrite = flag === "w" && mode === DEFAULT_FILE_MODE;
    const operation = isPlainWrite ? { write: path } : { writeWithFlags: [path, flag, mode] };
    await this.#call(operation, toBytes(data, encoding));
  }

  /** Replaces a file, so that a reader sees either the old contents or the new. */
  async writeFileAtomic(path: PathLike, data: Data, encoding?: BufferEncoding): Promise<void> {
    await this.#call({ writeAtomic: path }, toBytes(data, encoding));
  }

  appendFile(path: PathLike, data: Data, options?: BufferEncoding | WriteOptions): Promise<void> {
    const { flag = "a", ...rest } = expandEncoding(options);
    return this.writeFile(path, data, { ...rest, flag });
  }

  /** Opens a file. The guard does not check later operations on the `FileHandle`. */
  async open(
    path: PathLike,
    flags: OpenFlags = "r",
    mode = DEFAULT_FILE_MODE,
  ): Promise<FileHandle> {
    const { handle: file } = await this.#call({ open: [path, flags, mode] });
    let fileHandle: FileHandle | undefined;
    try {
      // A `FileHandle` cannot be created from a descriptor, so replace the file behind a new one.
      fileHandle = await open("/dev/null");
      checkReply(addon.assignFile(file, fileHandle.fd));
      return fileHandle;
    } catch (error) {
      await fileHandle?.close();
      throw error;
    } finally {
      await addon.closeHandle(file);
    }
  }

  readdir(path: PathLike, options?: { withFileTypes?: false | undefined }): Promise<OsString[]>;
  readdir(path: PathLike, options: { withFileTypes: true }): Promise<DirectoryEntry[]>;
  async readdir(
    path: PathLike,
    options: { withFileTypes?: boolean | undefined } = {},
  ): Promise<OsString[] | DirectoryEntry[]> {
    const { withFileTypes, ...rest } = requireObject(options);
    rejectUnknownOptions(rest);
    const reply = await this.#call({ readDir: path });
    const entries = decodeReply<{ name: OsString; type: string | null }[]>(reply);
    if (!withFileTypes) return entries.map(({ name }) => name);
    return entries.map(({ name, type }) => ({
      name,
      isFile: () => type === "file",
      isDirectory: () => type === "directory",
      isSymbolicLink: () => type === "symlink",
    }));
  }

  async stat(path: PathLike, options?: never): Promise<Stats> {
    rejectUnknownOptions(options);
    return createStats(await this.#call({ metadata: path }));
  }

  async lstat(path: PathLike, options?: never): Promise<Stats> {
    rejectUnknownOptions(options);
    return createStats(await this.#call({ symlinkMetadata: path }));
  }

  /** Rejects if the policy refuses to read `path`, even if it is absent. */
  async exists(path: PathLike): Promise<boolean> {
    return decodeReply(await this.#call({ exists: path }));
  }

  async readlink(path: PathLike, options?: never): Promise<OsString> {
    rejectUnknownOptions(options);
    return decodeReply(await this.#call({ readLink: path }));
  }

  async mkdir(path: PathLike, options: { recursive?: boolean | undefined } = {}): Promise<void> {
    const { recursive, ...rest } = requireObject(options);
    rejectUnknownOptions(rest);
    await this.#call(recursive ? { createDirAll: path } : { createDir: path });
  }

  async unlink(path: PathLike): Promise<void> {
    await this.#call({ removeFile: path });
  }

  async rmdir(path: PathLike, options?: never): Promise<void> {
    rejectUnknownOptions(options);
    await this.#call({ removeDir: path });
  }

  /** Removes a file, or a tree with `recursive`. With `force`, an absent `path` is no error. */
  async rm(
    path: PathLike,
    options: { recursive?: boolean | undefined; force?: boolean | undefined } = {},
  ): Promise<void> {
    const { recursive = false, force = false, ...rest } = requireObject(options);
    rejectUnknownOptions(rest);
    if (typeof recursive !== "boolean" || typeof force !== "boolean") {
      throw new PolicyError("`recursive` and `force` must be booleans");
    }
    try {
      const isTree = recursive && (await this.lstat(path)).isDirectory();
      await this.#call(isTree ? { removeDirAll: path } : { removeFile: path });
    } catch (error) {
      if (!(force && error instanceof OsError && error.code === "ENOENT")) throw error;
    }
  }

  async rename(oldPath: PathLike, newPath: PathLike): Promise<void> {
    await this.#call({ rename: [oldPath, newPath] });
  }

  async link(existingPath: PathLike, newPath: PathLike): Promise<void> {
    await this.#call({ hardLink: [existingPath, newPath] });
  }

  async symlink(target: PathLike, path: PathLike): Promise<void> {
    await this.#call({ symlink: [target, path] });
  }

  /** Returns the real path and the grant that allows `access`, without making the access. */
  async check(access: Access, path: PathLike): Promise<{ path: OsString; rule: string }> {
    return decodeReply(await this.#call({ check: [access, path] }));
  }
}

function expandEncoding<Options extends object>(
  options: BufferEncoding | Options | null | undefined,
): Partial<Options> & { encoding?: BufferEncoding | null | undefined } {
  return (
    typeof options === "string" ? { encoding: options } : requireObject(options)
  ) as Partial<Options>;
}

/** The constructor of `Stats` is deprecated. Its prototype derives the dates and the file type. */
function createStats(reply: Reply): Stats {
  return Object.assign(Object.create(Stats.prototype), JSON.parse(reply.json));
}
