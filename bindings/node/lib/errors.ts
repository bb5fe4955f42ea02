// One class for each kind of error.

import { getSystemErrorName } from "node:util";

/** The fields of an error, as the addon describes it. A field that does not apply is null. */
export interface ErrorDetails {
  hints?: string[];
  path?: string | Buffer | null;
  resolved?: string | Buffer | null;
  access?: string | null;
  rule?: string | null;
  line?: number | null;
  errno?: number | null;
  operation?: string | null;
}

/** The base class. `message` ends with one line for each hint. */
export class PinfoldError extends Error {
  /** An errno name such as `ENOENT` where `node:fs` would have one, or else `ERR_PINFOLD_*`. */
  readonly code: string;
  /** The ways to resolve the error, best first. */
  readonly hints: string[];
  /** The policy file, grant, program or operand that the error concerns. */
  readonly path: string | Buffer | undefined;

  constructor(code: string, message: string, details: ErrorDetails = {}) {
    super(message);
    this.code = code;
    this.hints = details.hints ?? [];
    this.path = details.path ?? undefined;
  }

  override get name(): string {
    return this.constructor.name;
  }
}

/** The policy, an option or an argument is invalid. */
export class PolicyError extends PinfoldError {
  /** The line of the policy file, starting at 1. */
  readonly line: number | undefined;

  constructor(message: string, details: ErrorDetails = {}) {
    super("ERR_PINFOLD_POLICY", message, details);
    this.line = details.line ?? undefined;
  }
}

/** A grant is not valid for the current state of the filesystem. The command did not start. */
export class RefusedError extends PinfoldError {
  readonly access: string;
  /** The path that the grant resolves to, if that is the reason. */
  readonly resolved: string | Buffer | undefined;

  constructor(message: string, details: ErrorDetails = {}) {
    super("ERR_PINFOLD_REFUSED", message, details);
    this.access = details.access ?? "";
    this.resolved = details.resolved ?? undefined;
  }
}

/** The policy does not allow an access that was requested from the guard. */
export class DeniedError extends PinfoldError {
  readonly access: string;
  /** The rule that denied the access. */
  readonly rule: string;

  constructor(message: string, details: ErrorDetails = {}) {
    super("EACCES", message, details);
    this.access = details.access ?? "";
    this.rule = details.rule ?? "";
  }
}

/** This host cannot enforce the policy. */
export class HostError extends PinfoldError {
  constructor(message: string, details?: ErrorDetails) {
    super("ERR_PINFOLD_HOST", message, details);
  }
}

/** The program was not found. */
export class NotFoundError extends PinfoldError {
  constructor(message: string, details?: ErrorDetails) {
    super("ENOENT", message, details);
  }
}

/** The program exists but cannot be executed. */
export class CannotRunError extends PinfoldError {
  constructor(message: string, details?: ErrorDetails) {
    super("EACCES", message, details);
  }
}

/** A system call failed. */
export class OsError extends PinfoldError {
  /** Negative, as in the errors of `node:fs`. */
  readonly errno: number | undefined;
  /** What failed, such as `open`. */
  readonly operation: string;

  constructor(message: string, details: ErrorDetails = {}) {
    super(details.errno ? getSystemErrorName(-details.errno) : "ERR_PINFOLD_OS", message, details);
    this.errno = details.errno ? -details.errno : undefined;
    this.operation = details.operation ?? "";
  }
}

/** A journal is malformed, or its hash chain is broken. */
export class JournalError extends PinfoldError {
  /** The first invalid line, starting at 1. */
  readonly line: number | undefined;

  constructor(message: string, details: ErrorDetails = {}) {
    super("ERR_PINFOLD_JOURNAL", message, details);
    this.line = details.line ?? undefined;
  }
}

/** The Rust code panicked, which is a bug in pinfold. */
export class InternalError extends PinfoldError {
  constructor(message: string, details?: ErrorDetails) {
    super("ERR_PINFOLD_INTERNAL", message, details);
  }
}

/** A stream of `run` exceeded `maxBuffer`, so the jail was killed. */
export class MaxBufferError extends PinfoldError {
  /** The output up to the limit. */
  readonly stdout: string | Buffer;
  readonly stderr: string | Buffer;

  constructor(message: string, stdout: string | Buffer, stderr: string | Buffer) {
    super("ERR_CHILD_PROCESS_STDIO_MAXBUFFER", message);
    this.stdout = stdout;
    this.stderr = stderr;
  }
}

/** An `AbortSignal` killed the jail. `cause` is the signal's reason. */
export class AbortError extends PinfoldError {
  constructor(signal: AbortSignal) {
    super("ABORT_ERR", "The operation was aborted");
    this.cause = signal.reason;
  }
}

const ERROR_CLASSES = {
  policy: PolicyError,
  refused: RefusedError,
  denied: DeniedError,
  host: HostError,
  not_found: NotFoundError,
  cannot_run: CannotRunError,
  os: OsError,
  journal: JournalError,
  internal: InternalError,
};

export interface Failure extends ErrorDetails {
  kind: keyof typeof ERROR_CLASSES;
  text: string;
}

export function createError(failure: Failure): PinfoldError {
  return new ERROR_CLASSES[failure.kind](failure.text, failure);
}
