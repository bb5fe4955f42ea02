import { encodeJson, type OsString, type PathLike, requireObject, toSeconds } from "./json.ts";
import { addon, checkReply, decodeReply, type Handle, type Reply } from "./native.ts";

export interface CheckpointStoreOptions {
  /** The default is the store of the `pinfold` command, under `XDG_STATE_HOME`. */
  directory?: PathLike | undefined;
  /** Bytes for all checkpoints. A change that would exceed it fails. The default is 10 GiB. */
  maxSize?: number | undefined;
  /** Milliseconds until a new checkpoint expires. The default is 7 days. */
  retention?: number | undefined;
}

export interface FileState {
  type: string;
  /** Four octal digits. */
  mode: string;
  uid: number;
  gid: number;
  size: number | null;
  /** Seconds since the epoch. */
  mtime: number;
  mtimeNsec: number;
  /** A symlink's target. */
  target: OsString | null;
  xattrs: { name: OsString; value: OsString }[];
}

/** A changed path. It has the keys of `pinfold diff --json`, in camel case. */
export interface Change {
  path: OsString;
  op: "create" | "modify" | "delete";
  contentChanged: boolean;
  renamedFrom: OsString | null;
  before: FileState | null;
  after: FileState | null;
  /** Returns the contents before the run, or null if there are none or they are not available. */
  readBefore(): Promise<Buffer | null>;
  /** Returns the contents after the run, or null if there are none or they are not available. */
  readAfter(): Promise<Buffer | null>;
}

export interface RollbackOptions {
  /** Also restores conflicting paths, after saving them in another checkpoint. */
  force?: boolean | undefined;
  /** Restores only these paths and their descendants. */
  paths?: readonly PathLike[] | undefined;
}

export interface RollbackResult {
  /** False if nothing was changed, because of `conflicts`. */
  restored: boolean;
  pathCount: number;
  /** The id of the checkpoint that holds what the rollback replaced. */
  savedCheckpoint: string | null;
  /** Whether the store had no space for the files that the run wrote. */
  outputDiscarded: boolean;
  conflicts: { path: OsString; reason: "changed" | "overlap" | "unavailable"; message: string }[];
  /** The owners, modes, timestamps and xattrs that could not be restored. */
  attributeErrors: string[];
}

/** The changes that were refused because their previous state could not be saved. */
export interface SaveFailure {
  count: number;
  /** The path and the error of the first one. */
  path: OsString;
  message: string;
}

interface CheckpointFields {
  id: string;
  state: Checkpoint["state"];
  directory: OsString;
  command: OsString;
  rollbackOf: string | null;
  started: string;
  expires: string;
  size: number;
}

async function callStore(store: Handle, operation: unknown): Promise<Reply> {
  return checkReply(await addon.callStore(store, encodeJson(operation)));
}

export let getStoreHandle: (store: CheckpointStore) => Handle;

/** A directory of checkpoints. */
export class CheckpointStore {
  readonly #handle: Handle;

  static {
    getStoreHandle = (store) => store.#handle;
  }

  constructor(options: CheckpointStoreOptions = {}) {
    const { retention, ...rest } = requireObject(options);
    const json = encodeJson({ ...rest, retention: toSeconds(retention) });
    this.#handle = checkReply(addon.createStore(json)).handle;
  }

  /** Begins a checkpoint, for `Sandbox.withCheckpoint`. `directory` is its key for `latest`. */
  async begin(directory: PathLike = ".", description = ""): Promise<Recording> {
    const reply = await callStore(this.#handle, { begin: [directory, description] });
    return new Recording(this.#handle, reply.handle, decodeReply(reply));
  }

  async list(): Promise<Checkpoint[]> {
    const rows = decodeReply<CheckpointFields[]>(await callStore(this.#handle, "list"));
    return rows.map((fields) => new Checkpoint(this.#handle, fields));
  }

  async get(id: string): Promise<Checkpoint> {
    return new Checkpoint(this.#handle, decodeReply(await callStore(this.#handle, { get: id })));
  }

  /** Returns the last checkpoint of `directory` that has not been rolled back. */
  async latest(directory: PathLike = "."): Promise<Checkpoint | null> {
    const reply = await callStore(this.#handle, { latest: directory });
    const fields = decodeReply<CheckpointFields | null>(reply);
    return fields && new Checkpoint(this.#handle, fields);
  }

  /** Removes the expired checkpoints, and returns their number. */
  async prune(): Promise<number> {
    return decodeReply(await callStore(this.#handle, "prune"));
  }
}

export let getRecordingHandle: (recording: Recording) => Handle;

/** A checkpoint that is being recorded. */
export class Recording {
  readonly id: string;
  readonly #store: Handle;
  readonly #handle: Handle;
  #checkpoint: Promise<Checkpoint> | undefined;

  static {
    getRecordingHandle = (recording) => recording.#handle;
  }

  /** @internal */
  constructor(store: Handle, handle: Handle, id: string) {
    this.id = id;
    this.#store = store;
    this.#handle = handle;
  }

  get failure(): SaveFailure | null {
    return decodeReply(addon.getSaveFailure(this.#handle));
  }

  /** Ends the recording. Commands and guards that still use it can make no further change. */
  finish(): Promise<Checkpoint> {
    this.#checkpoint ??= addon
      .finishRecording(this.#handle)
      .then((reply) => new Checkpoint(this.#store, decodeReply(reply)));
    return this.#checkpoint;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.finish();
  }
}

/** A stored checkpoint. Its fields describe it as it was when this object was created. */
export class Checkpoint {
  readonly id: string;
  readonly state: "recording" | "recorded" | "rolling-back" | "rolled-back";
  readonly directory: OsString;
  readonly description: OsString;
  /** The id of the checkpoint whose rollback created this one. */
  readonly rollbackOf: string | null;
  readonly started: Date;
  readonly expires: Date;
  /** Bytes in the store. */
  readonly size: number;
  readonly #store: Handle;

  /** @internal */
  constructor(store: Handle, fields: CheckpointFields) {
    this.#store = store;
    this.id = fields.id;
    this.state = fields.state;
    this.directory = fields.directory;
    this.description = fields.command;
    this.rollbackOf = fields.rollbackOf;
    this.started = new Date(fields.started);
    this.expires = new Date(fields.expires);
    this.size = fields.size;
  }

  /** Returns the changes, sorted by path. */
  async diff(): Promise<Change[]> {
    const reply = await callStore(this.#store, { diff: this.id });
    const readContents = async (index: number, isBefore: boolean) =>
      checkReply(await addon.readChange(reply.handle, index, isBefore)).bytes ?? null;
    return decodeReply<Change[]>(reply).map((change, index) => ({
      ...change,
      readBefore: () => readContents(index, true),
      readAfter: () => readContents(index, false),
    }));
  }

  /** Undoes the changes. If another process has since changed a path, `restored` is false. */
  async rollback(options: RollbackOptions = {}): Promise<RollbackResult> {
    return decodeReply(await callStore(this.#store, { rollback: [this.id, options] }));
  }

  async remove(): Promise<void> {
    await callStore(this.#store, { remove: this.id });
  }
}
