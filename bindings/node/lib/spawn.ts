import { EventEmitter } from "node:events";
import { Socket } from "node:net";
import { constants } from "node:os";
import { Duplex, type Readable, type Stream, type Writable } from "node:stream";
import { type Arguments, encodeCommand } from "./command.ts";
import { AbortError, PolicyError } from "./errors.ts";
import {
  type ExitResult,
  Jail,
  type JailOptions,
  type SandboxContext,
  type Signal,
} from "./jail.ts";
import type { PathLike } from "./json.ts";

export type StdioMode = "pipe" | "ignore" | "inherit";

/** A mode, a descriptor, or an object that has one, such as `process.stdout` or a `FileHandle`. */
export type StdioEntry = StdioMode | number | { fd: number } | Stream | null | undefined;

export interface SpawnOptions extends JailOptions {
  /** The command's descriptors, from 0. The default is `"pipe"` for the first three. */
  stdio?: StdioMode | readonly StdioEntry[] | undefined;
}

export interface JailedProcessEvents {
  spawn: [];
  error: [error: Error];
  exit: [code: number | null, signal: Signal | null];
  close: [code: number | null, signal: Signal | null];
}

/** A `JailedProcess` whose three standard streams are pipes. */
export interface PipedProcess extends JailedProcess {
  readonly stdin: Writable;
  readonly stdout: Readable;
  readonly stderr: Readable;
}

/** Linux's `SIGRTMAX`. */
const MAX_SIGNAL_NUMBER = 64;

/**
 * A command in a jail, like a `ChildProcess`. It emits `spawn`, `exit` and `close`, or `error` and
 * `close` if the command cannot start.
 */
export class JailedProcess extends EventEmitter<JailedProcessEvents> {
  readonly stdin: Writable | null;
  readonly stdout: Readable | null;
  readonly stderr: Readable | null;
  /** This process's end of each `"pipe"` in the `stdio` option. */
  readonly stdio: (Duplex | null)[];
  /** From `spawn` on, the pid of an ancestor of the command. Use `kill` to send a signal. */
  pid: number | undefined;
  exitCode: number | null = null;
  signalCode: Signal | null = null;
  /** Whether `kill` has sent a signal. */
  killed = false;
  #jail: Jail | undefined;
  readonly #completion = Promise.withResolvers<ExitResult>();
  #isAwaited = false;

  /** @internal */
  constructor(sandbox: SandboxContext, command: PathLike, args: Arguments, options: SpawnOptions) {
    super();
    const { stdio: stdioOption, signal, ...rest } = options;
    const stdio = resolveStdio(stdioOption ?? "pipe");
    const request = { command: encodeCommand(command, args, rest), streams: stdio, signal };
    const onStart = (pid: number) => {
      this.pid = pid;
      for (const stream of this.stdio) stream?.off("error", ignoreError);
      this.emit("spawn");
    };
    const jail = signal?.aborted ? undefined : new Jail(sandbox, { ...request, onStart });
    this.#jail = jail;
    this.stdio = stdio.map((source, index) => {
      if (source !== "pipe") return null;
      const fd = jail?.pipeFds[index];
      if (fd == null) return createEmptyStream();
      return new Socket({ fd, readable: index !== 0, writable: index === 0 || index > 2 });
    });
    // If the command cannot start, a pending write fails with EPIPE. `error` reports the cause.
    for (const stream of this.stdio) stream?.on("error", ignoreError);
    this.stdin = this.stdio[0] ?? null;
    this.stdout = this.stdio[1] ?? null;
    this.stderr = this.stdio[2] ?? null;
    this.#completion.promise.catch(() => {});
    void this.#watchExit(signal);
  }

  async #watchExit(signal: AbortSignal | undefined): Promise<void> {
    const outputs = this.stdio.slice(1).filter((stream) => stream !== null);
    const closures = outputs.map(
      (stream) => new Promise((resolve) => stream.once("close", resolve)),
    );
    let error: Error | undefined;
    const exit = await this.#jail?.exit.catch((failure: Error) => {
      error = failure;
    });
    if (signal?.aborted) error ??= new AbortError(signal);
    this.#jail = undefined;
    this.exitCode = exit?.result.status ?? null;
    this.signalCode = exit?.result.signal ?? null;
    this.stdin?.destroy();
    // On a tick, an exception in a listener is an uncaught exception, as with `child_process`.
    process.nextTick(() => {
      const isReportedByWait = this.#isAwaited && this.listenerCount("error") === 0;
      if (error && !isReportedByWait) this.emit("error", error);
    });
    if (exit) process.nextTick(() => this.emit("exit", this.exitCode, this.signalCode));
    await new Promise((resolve) => process.nextTick(resolve));
    // A stream that nothing reads would never close. `child_process` also discards its data.
    for (const stream of outputs) if (stream.listenerCount("readable") === 0) stream.resume();
    await Promise.all(closures);
    process.nextTick(() => {
      if (exit && !error) this.#completion.resolve(exit.result);
      else this.#completion.reject(error);
      this.emit("close", this.exitCode, this.signalCode);
    });
  }

  /** Resolves on `close`. Rejects with the `error` event's error, which then needs no listener. */
  wait(): Promise<ExitResult> {
    this.#isAwaited = true;
    return this.#completion.promise;
  }

  /**
   * Sends `signal` to the command, once it has started. `SIGKILL` kills every process in the jail,
   * as does the command's exit. Returns false if the jail has already exited.
   */
  kill(signal: Signal = "SIGTERM"): boolean {
    const number = typeof signal === "string" ? constants.signals[signal] : signal;
    if (!Number.isInteger(number) || number < 0 || number > MAX_SIGNAL_NUMBER) {
      throw new PolicyError(`unknown signal: ${signal}`);
    }
    if (!this.#jail) return false;
    this.#jail.sendSignal(number);
    this.killed ||= number !== 0;
    return true;
  }

  /** Makes the jail keep the event loop alive, which is the default. */
  ref(): void {
    this.#jail?.keepAliveTimer.ref();
  }

  /** Lets this process exit while the jail runs. That exit kills the jail. */
  unref(): void {
    this.#jail?.keepAliveTimer.unref();
  }

  /** Kills every process in the jail, closes the pipes, and waits for `close`. */
  async [Symbol.asyncDispose](): Promise<void> {
    this.kill("SIGKILL");
    for (const stream of this.stdio) stream?.destroy();
    await this.#completion.promise.catch(() => {});
  }
}

function ignoreError(): void {}

/** Converts each entry to `"pipe"`, `"ignore"` or a descriptor. */
function resolveStdio(stdio: StdioMode | readonly StdioEntry[]): (string | number)[] {
  const entries: readonly StdioEntry[] = Array.isArray(stdio) ? stdio : [stdio, stdio, stdio];
  return Array.from({ length: Math.max(entries.length, 3) }, (_, index) => {
    const entry = entries[index] ?? (index < 3 ? "pipe" : "ignore");
    if (entry === "pipe" || entry === "ignore") return entry;
    if (entry === "inherit") return index;
    const fd = typeof entry === "object" && "fd" in entry ? entry.fd : entry;
    if (typeof fd === "number" && Number.isInteger(fd) && fd >= 0) return fd;
    throw new PolicyError(
      `stdio[${index}] must be "pipe", "ignore", "inherit", a descriptor, or an object with an ` +
        'open `fd`; for any other stream, use "pipe" and `pipe()`',
    );
  });
}

/** Returns a stand-in for a pipe of a command that was aborted before it started. */
function createEmptyStream(): Duplex {
  return new Duplex({
    allowHalfOpen: false,
    read() {
      this.push(null);
    },
    write: (_chunk, _encoding, callback) => callback(),
  });
}
