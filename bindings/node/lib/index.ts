export {
  type Change,
  Checkpoint,
  CheckpointStore,
  type CheckpointStoreOptions,
  type FileState,
  Recording,
  type RollbackOptions,
  type RollbackResult,
  type SaveFailure,
} from "./checkpoint.ts";
export type { Arguments, CommandOptions, Environment } from "./command.ts";
export type * from "./diagnostics.ts";
export {
  AbortError,
  CannotRunError,
  DeniedError,
  HostError,
  InternalError,
  JournalError,
  MaxBufferError,
  NotFoundError,
  OsError,
  PinfoldError,
  PolicyError,
  RefusedError,
} from "./errors.ts";
export * from "./guard.ts";
export type { ExitResult, JailOptions, KillCause, Signal } from "./jail.ts";
export * from "./journal.ts";
export type { OsString, PathLike } from "./json.ts";
export { type Access, Policy, type PolicyOptions, type Profile } from "./policy.ts";
export type { RunOptions, RunResult } from "./run.ts";
export * from "./sandbox.ts";
export * from "./spawn.ts";
export { parseRunStatus, type RunStatus, type WrapOptions, type WrappedCommand } from "./wrap.ts";
