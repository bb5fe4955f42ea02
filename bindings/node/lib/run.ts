import { constants } from "node:buffer";
import { type Arguments, encodeCommand, splitParameters } from "./command.ts";
import { AbortError, MaxBufferError, PolicyError } from "./errors.ts";
import { type ExitResult, Jail, type JailOptions, type SandboxContext } from "./jail.ts";
import { type PathLike, toBytes } from "./json.ts";

export interface RunOptions extends JailOptions {
  /** The command's standard input. The default is `/dev/null`. */
  input?: string | ArrayBufferView | undefined;
  /** The encoding of `stdout` and `stderr`. The default is `"utf8"`. */
  encoding?: BufferEncoding | "buffer" | undefined;
  /** Bytes of `stdout`, and of `stderr`, past which the jail is killed. The default is 64 MiB. */
  maxBuffer?: number | undefined;
}

export interface RunResult<Output = string> extends ExitResult {
  stdout: Output;
  stderr: Output;
}

const DEFAULT_MAX_BUFFER = 64 << 20;

export async function runCommand(
  sandbox: SandboxContext,
  command: PathLike,
  argsOrOptions: Arguments | RunOptions | undefined,
  trailingOptions: RunOptions | undefined,
  extraArguments: unknown[],
): Promise<RunResult<string | Buffer>> {
  const [args, options] = splitParameters(argsOrOptions, trailingOptions, extraArguments);
  const { input, encoding = "utf8", maxBuffer = DEFAULT_MAX_BUFFER, signal, ...rest } = options;
  if (encoding !== "buffer" && !Buffer.isEncoding(encoding)) {
    throw new PolicyError(`unknown \`encoding\`: ${encoding}`);
  }
  if (typeof maxBuffer !== "number" || !(maxBuffer >= 0)) {
    throw new PolicyError("`maxBuffer` must be a number of bytes");
  }
  if (signal?.aborted) throw new AbortError(signal);
  const maxLength = encoding === "buffer" ? constants.MAX_LENGTH : constants.MAX_STRING_LENGTH;
  const byteLimit = Math.floor(Math.min(maxBuffer, maxLength));
  const exit = await new Jail(sandbox, {
    command: encodeCommand(command, args, rest),
    streams: byteLimit,
    input: input === undefined ? undefined : toBytes(input),
    signal,
  }).exit;
  if (signal?.aborted) throw new AbortError(signal);
  const decodeOutput = (bytes: Buffer) =>
    encoding === "buffer" ? bytes : bytes.toString(encoding);
  const [stdout, stderr] = [decodeOutput(exit.stdout), decodeOutput(exit.stderr)];
  if (exit.overflow) {
    const message = `${exit.overflow} exceeded \`maxBuffer\` of ${byteLimit} bytes`;
    throw new MaxBufferError(message, stdout, stderr);
  }
  return { ...exit.result, stdout, stderr };
}
