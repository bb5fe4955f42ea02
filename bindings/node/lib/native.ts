// Loads the addon, and declares the functions of `src/`.

import { createRequire } from "node:module";
import { join } from "node:path";
import { createError } from "./errors.ts";
import { decodeJson } from "./json.ts";

/** An opaque reference to a Rust object. */
export type Handle = { readonly __brand: "Handle" };

/** A function sets either `failure`, or the other fields that it documents. */
export interface Reply {
  json: string;
  text: string;
  bytes: Buffer;
  handle: Handle;
  failure?: string;
}

export type JailListener = (
  event: number | string,
  stdout?: Buffer | null,
  stderr?: Buffer | null,
) => void;

interface Addon {
  closeHandle(handle: Handle): Promise<Reply>;

  createPolicy(options: string): Reply;
  parsePolicy(toml: string): Reply;
  readPolicy(path: string): Promise<Reply>;
  formatPolicy(policy: Handle): Reply;
  mergePolicies(policy: Handle, other: Handle): Reply;
  nestPolicies(inner: Handle, outer: Handle): Reply;

  createSandboxSync(policy: Handle, options: string, nativeDirectory: string): Reply;
  createSandbox(policy: Handle, options: string, nativeDirectory: string): Promise<Reply>;
  replacePolicy(sandbox: Handle, policy: Handle): Promise<Reply>;
  attachRecording(sandbox: Handle, recording: Handle): Reply;
  checkPolicy(sandbox: Handle): Promise<Reply>;
  checkAccess(sandbox: Handle, access: string, path: string): Promise<Reply>;
  checkConnection(sandbox: Handle, destination: string): Promise<Reply>;
  diagnoseHost(sandbox: Handle): Promise<Reply>;

  startJail(
    sandbox: Handle,
    request: string,
    streams: number | string,
    input: Uint8Array | undefined,
    listener: JailListener,
  ): Reply;
  signalJail(jail: Handle, signal: number): Reply;

  wrapCommand(
    sandbox: Handle,
    request: string,
    options: string,
    store: Handle | undefined,
  ): Promise<Reply>;
  parseRunStatus(json: Uint8Array): Reply;

  callGuard(sandbox: Handle, operation: string, data: Uint8Array | undefined): Promise<Reply>;
  assignFile(file: Handle, fd: number): Reply;

  openJournal(path: string): Promise<Reply>;
  readRecords(reader: Handle): Promise<Reply>;
  verifyJournal(path: string, head: string | undefined): Promise<Reply>;

  createStore(options: string): Reply;
  callStore(store: Handle, operation: string): Promise<Reply>;
  getSaveFailure(recording: Handle): Reply;
  finishRecording(recording: Handle): Promise<Reply>;
  readChange(diff: Handle, index: number, isBefore: boolean): Promise<Reply>;
}

/** The directory of the addon, `pinfold` and `pinfold-stage`. */
export const nativeDirectory = join(import.meta.dirname, "..", "native");

export const addon: Addon = createRequire(import.meta.url)(join(nativeDirectory, "pinfold.node"));

/** Returns `reply`, or throws its failure. */
export function checkReply(reply: Reply): Reply {
  if (reply.failure !== undefined) throw createError(decodeJson(reply.failure));
  return reply;
}

/** Returns the JSON value of `reply`, or throws its failure. */
export function decodeReply<T>(reply: Reply): T {
  return decodeJson(checkReply(reply).json);
}
