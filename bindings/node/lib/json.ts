// The JSON in which values pass to and from the addon. Bytes are `{"hex": …}`, as in the journal.

import { fileURLToPath } from "node:url";
import { inspect } from "node:util";
import { PolicyError } from "./errors.ts";

/** A path. A `Buffer` holds one that is not UTF-8, which a policy does not accept. */
export type PathLike = string | Buffer | URL;

/** A path or a name in a result. It is a `Buffer` only if it is not UTF-8. */
export type OsString = string | Buffer;

/** Unlike `JSON.stringify`, throws for a value that it would drop, such as a limit of `NaN`. */
export function encodeJson(value: unknown): string {
  return JSON.stringify(toJsonValue(value));
}

/** `name` identifies `value` in an error message. */
export function toJsonValue(value: unknown, name?: string): unknown {
  if (typeof value === "string") {
    if (!value.isWellFormed())
      throw new PolicyError(`${describeValue(name)} contains an unpaired surrogate`);
    return value;
  }
  if (value == null || typeof value === "boolean" || Number.isFinite(value)) return value ?? null;
  if (value instanceof URL) return fileURLToPath(value);
  if (value instanceof Uint8Array) return { hex: Buffer.from(value).toString("hex") };
  if (Array.isArray(value)) return value.map((item) => toJsonValue(item, name));
  if (isPlainObject(value)) {
    // With no prototype, a key named `__proto__` is an ordinary one.
    const converted = Object.create(null);
    for (const key in value) {
      const item = value[key];
      if (item !== undefined) converted[key] = toJsonValue(item, key);
    }
    return converted;
  }
  throw new PolicyError(`${describeValue(name)} cannot be ${inspect(value, { depth: -1 })}`);
}

function describeValue(key: string | undefined): string {
  return key === undefined ? "an argument" : `\`${key}\``;
}

/** Also true for a plain object of another realm, such as a test runner's `vm` context. */
function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== "object" || value === null) return false;
  const prototype = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

/** Parses `json`, and converts its keys to camel case unless `keepsKeys` is set. */
export function decodeJson<T>(json: string, keepsKeys = false): T {
  return fromJsonValue(JSON.parse(json), keepsKeys) as T;
}

function fromJsonValue(value: unknown, keepsKeys: boolean): unknown {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map((item) => fromJsonValue(item, keepsKeys));
  const fields = value as Record<string, unknown>;
  if (typeof fields.hex === "string") return Buffer.from(fields.hex, "hex");
  // A journal's keys are untrusted, so update the own properties that `JSON.parse` created.
  const converted: Record<string, unknown> = keepsKeys ? fields : {};
  for (const key of Object.keys(fields)) {
    const convertedKey = keepsKeys ? key : camelCaseKeys.getOrInsertComputed(key, toCamelCase);
    converted[convertedKey] = fromJsonValue(fields[key], keepsKeys);
  }
  return converted;
}

/** The addon's results have a fixed set of keys. */
const camelCaseKeys = new Map<string, string>();

function toCamelCase(key: string): string {
  return key.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
}

/** Converts milliseconds to the seconds that the addon takes. It validates any other value. */
export function toSeconds(milliseconds: unknown): unknown {
  return typeof milliseconds === "number" ? milliseconds / 1000 : milliseconds;
}

/** Returns `value`, or `{}` if it is absent. Destructuring would ignore any other type of value. */
export function requireObject<T extends object>(
  value: T | null | undefined,
  name = "options",
): Partial<T> {
  if (value == null) return {};
  if (isPlainObject(value) || (value as object) === process.env) return value;
  throw new PolicyError(`\`${name}\` must be a plain object, not ${inspect(value, { depth: -1 })}`);
}

/** Throws if `unknownOptions`, which remain after destructuring, has a value. */
export function rejectUnknownOptions(unknownOptions: object | undefined): void {
  const entry = Object.entries(requireObject(unknownOptions)).find(
    ([, value]) => value !== undefined,
  );
  if (entry) throw new PolicyError(`unknown option \`${entry[0]}\``);
}

/** Returns the bytes of `data`, without copying a view. */
export function toBytes(data: string | ArrayBufferView, encoding?: BufferEncoding): Uint8Array {
  if (typeof data === "string") return Buffer.from(data, encoding);
  if (ArrayBuffer.isView(data))
    return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  throw new PolicyError("the data must be a string, a Buffer, a typed array or a DataView");
}
