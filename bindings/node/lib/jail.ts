// A jail's lifetime and events, for `run` and `spawn`.

import { addAbortListener } from "node:events";
import { constants } from "node:os";
import { clearInterval, setInterval } from "node:timers";
import type { CommandOptions } from "./command.ts";
import type { Explanation, Warning } from "./diagnostics.ts";
import { createError, type Failure, PolicyError } from "./errors.ts";
import { decodeJson } from "./json.ts";
import { addon, checkReply, type Handle, type JailListener } from "./native.ts";

export interface JailOptions extends CommandOptions {
  /** Aborting it kills every process in the jail. */
  signal?: AbortSignal | undefined;
  /** Observes the command's system calls for `explanation`. This slows the command. */
  explain?: boolean | undefined;
}

export type KillCause = "timeout" | "memory" | "cpu_time" | "file_size" | "seccomp";

/** A name, or the number of a signal that has none, such as a real-time signal. */
export type Signal = NodeJS.Signals | number;

/** How a command ended. */
export interface ExitResult {
  /** The exit code, or null if a signal terminated the command. */
  status: number | null;
  signal: Signal | null;
  timedOut: boolean;
  /** The limit or filter that killed the command. */
  killCause: KillCause | null;
  /** Why some events of this run are missing from the journal. */
  journalError: string | null;
  /** Set with the `explain` option. */
  explanation: Explanation | null;
}

export interface JailExit {
  result: ExitResult;
  stdout: Buffer;
  stderr: Buffer;
  /** The stream that exceeded `maxBuffer`. */
  overflow: string | null;
}

type NativeStatus = Omit<ExitResult, "status" | "explanation"> & { code: number | null };

type JailEvent =
  | { type: "started"; pid: number }
  | { type: "warning"; warning: Warning }
  | { type: "failed"; failure: Failure }
  | ({ type: "exited"; status: NativeStatus } & Pick<JailExit, "overflow"> &
      Pick<ExitResult, "explanation">);

/** What a jail needs from its sandbox. */
export interface SandboxContext {
  handle: Handle;
  onWarning(warning: Warning): void;
}

export interface JailRequest {
  /** The result of `encodeCommand`. */
  command: string;
  /** The `maxBuffer` of captured output, or the `stdio` entries. */
  streams: number | (string | number)[];
  input?: Uint8Array | undefined;
  signal: AbortSignal | undefined;
  onStart?(pid: number): void;
}

const MAX_TIMER_DELAY = 2 ** 31 - 1;
const NO_OUTPUT = Buffer.alloc(0);

// Some numbers have two names. Node.js reports the first.
const SIGNAL_NAMES = new Map(
  Object.entries(constants.signals)
    .map(([name, number]) => [number, name as NodeJS.Signals] as const)
    .toReversed(),
);

export function getSignalName(signal: Signal | null): Signal | null {
  return (typeof signal === "number" && SIGNAL_NAMES.get(signal)) || signal;
}

/** A number is the exit code of a command about which there is nothing else to report. */
function decodeEvent(message: number | string): JailEvent {
  if (typeof message === "string") return decodeJson(message);
  return {
    type: "exited",
    status: { code: message, signal: null, timedOut: false, killCause: null, journalError: null },
    explanation: null,
    overflow: null,
  };
}

export class Jail {
  /** This process's descriptor for each `"pipe"` in `stdio`. The caller must close them. */
  readonly pipeFds: (number | null)[];
  /** Settles when every process in the jail has exited. */
  readonly exit: Promise<JailExit>;
  /** Keeps the event loop alive until the jail exits. */
  readonly keepAliveTimer: NodeJS.Timeout;
  /** The addon kills the jail if this is garbage collected, so the listener refers to it. */
  readonly #handle: Handle;

  constructor(sandbox: SandboxContext, { command, streams, input, signal, onStart }: JailRequest) {
    if (signal != null && typeof signal.addEventListener !== "function") {
      throw new PolicyError("`signal` must be an AbortSignal");
    }
    const { promise, resolve, reject } = Promise.withResolvers<JailExit>();
    const listener: JailListener = (message, stdout, stderr) => {
      const event = decodeEvent(message);
      // An exception in a user's callback must be an ordinary uncaught exception.
      if (event.type === "started") return queueMicrotask(() => onStart?.(event.pid));
      if (event.type === "warning") return queueMicrotask(() => sandbox.onWarning(event.warning));
      clearInterval(this.keepAliveTimer);
      abortSubscription?.[Symbol.dispose]();
      if (event.type === "failed") return reject(createError(event.failure));
      const { code, signal: exitSignal, timedOut, killCause, journalError } = event.status;
      const { explanation, overflow } = event;
      const signal = getSignalName(exitSignal);
      const result = { status: code, signal, timedOut, killCause, journalError, explanation };
      resolve({ result, stdout: stdout ?? NO_OUTPUT, stderr: stderr ?? NO_OUTPUT, overflow });
    };
    const reply = addon.startJail(
      sandbox.handle,
      command,
      typeof streams === "number" ? streams : JSON.stringify(streams),
      input,
      listener,
    );
    this.#handle = checkReply(reply).handle;
    this.pipeFds = typeof streams === "number" ? [] : JSON.parse(reply.json);
    this.exit = promise;
    this.keepAliveTimer = setInterval(() => {}, MAX_TIMER_DELAY);
    const abortSubscription =
      signal && addAbortListener(signal, () => this.sendSignal(constants.signals.SIGKILL));
  }

  sendSignal(signalNumber: number): void {
    checkReply(addon.signalJail(this.#handle, signalNumber));
  }
}
