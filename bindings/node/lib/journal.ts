import {
  decodeJson,
  encodeJson,
  type PathLike,
  rejectUnknownOptions,
  requireObject,
} from "./json.ts";
import { addon, checkReply, decodeReply } from "./native.ts";

/** One line of a journal. Its keys are those of the file, and are not converted to camel case. */
export interface JournalRecord {
  seq: number;
  time: string;
  run: string;
  event: string;
  [field: string]: unknown;
}

export interface VerifiedJournal {
  /** The number of events. */
  events: number;
  /** The hash of the last complete line. Store it elsewhere to detect a rewrite or truncation. */
  head: string;
  /** Whether the journal ends in a torn line, which the next writer will record. */
  tornTail: boolean;
}

/** Iterates over the records of a journal, without verifying its hash chain. */
export async function* readJournal(path: PathLike): AsyncGenerator<JournalRecord, void> {
  const { handle } = checkReply(await addon.openJournal(encodeJson(path)));
  try {
    for (;;) {
      const { json } = checkReply(await addon.readRecords(handle));
      const records = decodeJson<JournalRecord[]>(json, true);
      if (records.length === 0) return;
      yield* records;
    }
  } finally {
    await addon.closeHandle(handle);
  }
}

/** Verifies a journal's hash chain, and that it has a line whose hash is `head`. */
export async function verifyJournal(
  path: PathLike,
  options: { head?: string | undefined } = {},
): Promise<VerifiedJournal> {
  const { head, ...rest } = requireObject(options);
  rejectUnknownOptions(rest);
  return decodeReply(await addon.verifyJournal(encodeJson(path), head));
}
