import assert from "node:assert/strict";
import * as fs from "node:fs";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { DeniedError, OsError, PolicyError, RefusedError, type WriteOptions } from "pinfold";
import { Scratch, SECRET } from "./support.ts";

test("files are read and written as with node:fs", async () => {
  const scratch = new Scratch();
  const guard = scratch.createSandbox().guard();
  await guard.writeFile("file", "é");
  await guard.appendFile("file", new Uint8Array([0, 65, 66, 0]).subarray(1, 3));
  assert.equal(scratch.readFile("ws/file"), "éAB");
  assert.deepEqual(await guard.readFile("file"), Buffer.from("éAB"));
  assert.equal(await guard.readFile(pathToFileURL(scratch.getPath("ws/file")), "hex"), "c3a94142");
  await guard.writeFileAtomic("file", "");
  assert.equal(await guard.readFile("file", { encoding: "utf8" }), "");
  await assert.rejects(guard.writeFile("file", "", { flag: "wx" }), { code: "EEXIST" });
  await guard.writeFile("private", "6869", { mode: 0o400, encoding: "hex" });
  assert.equal(fs.statSync(scratch.getPath("ws/private")).mode & 0o777, 0o400);
  assert.equal(scratch.readFile("ws/private"), "hi");
  await assert.rejects(guard.writeFile("file", "", { flush: true } as WriteOptions), /`flush`/);
});

test("text is decoded as by node:fs", async () => {
  const scratch = new Scratch();
  const guard = scratch.createSandbox().guard();
  // A byte order mark, a NUL, an emoji, a truncated sequence, a surrogate and an overlong encoding.
  await guard.writeFile("file", "efbbbf00f09f9880e28241eda080c0af", "hex");
  assert.equal(await guard.readFile("file", "utf8"), scratch.readFile("ws/file"));
});

test("readFile returns the full contents at and above MAX_COPIED_SIZE", async () => {
  const scratch = new Scratch();
  const guard = scratch.createSandbox().guard();
  for (const size of [4 << 20, (4 << 20) + 2]) {
    const contents = Buffer.alloc(size, "é");
    await guard.writeFile("file", contents);
    assert.ok(contents.equals(await guard.readFile("file")));
    assert.ok(contents.toString() === (await guard.readFile("file", "utf8")));
  }
});

test("open returns a FileHandle", async () => {
  const scratch = new Scratch();
  const guard = scratch.createSandbox().guard();
  await using output = await guard.open("file", "w+", 0o400);
  await output.write("contents");
  assert.equal(await text(output.createReadStream({ start: 3, autoClose: false })), "tents");
  await using input = await guard.open("file");
  assert.equal(await input.readFile("utf8"), "contents");
  await assert.rejects(input.write("more"), { code: "EBADF" });
});

test("directory entries are created, listed and removed", async () => {
  const scratch = new Scratch();
  const guard = scratch.createSandbox().guard();
  await guard.mkdir("a/b", { recursive: true });
  await guard.mkdir("empty");
  await guard.writeFile("a/old", "text");
  await guard.rename("a/old", "a/file");
  await guard.link("a/file", "hard-link");
  await guard.symlink("file", "a/symlink");
  assert.equal(await guard.readlink("a/symlink"), "file");
  const entries = await guard.readdir("a", { withFileTypes: true });
  const rows = entries.map((entry) => [
    entry.name,
    entry.isDirectory(),
    entry.isFile(),
    entry.isSymbolicLink(),
  ]);
  assert.deepEqual(rows.sort(), [
    ["b", true, false, false],
    ["file", false, true, false],
    ["symlink", false, false, true],
  ]);

  const [stats, expected] = [
    await guard.stat("a/symlink"),
    fs.statSync(scratch.getPath("ws/a/file")),
  ];
  assert.ok(stats instanceof fs.Stats && stats.isFile());
  assert.deepEqual(
    [stats.size, stats.nlink, stats.ino, stats.mtime],
    [4, 2, expected.ino, expected.mtime],
  );
  assert.ok((await guard.lstat("a/symlink")).isSymbolicLink());

  await assert.rejects(guard.rm("a"), { code: "EISDIR" });
  await guard.rm("a", { recursive: true });
  await guard.rm("a", { recursive: true, force: true });
  await guard.rmdir("empty");
  assert.deepEqual([await guard.exists("a"), await guard.exists("hard-link")], [false, true]);
  await guard.unlink("hard-link");
  assert.deepEqual(await guard.readdir("."), []);
});

test("a denied path and a symlink out of the grants are refused", async () => {
  const scratch = new Scratch();
  scratch.writeFile("ws/.env", SECRET);
  fs.symlinkSync("../outside/secret", scratch.getPath("ws/symlink"));
  const guard = scratch.createSandbox({ write: ".", deny: ".env" }).guard();
  await assert.rejects(guard.readFile("symlink"), {
    constructor: DeniedError,
    code: "EACCES",
    access: "read",
    path: scratch.getPath("outside/secret"),
    rule: "no grant covers it",
  });
  await assert.rejects(guard.open(".env"), DeniedError);
  await assert.rejects(guard.appendFile(".env", "x"), DeniedError);
  await assert.rejects(guard.rm(".env", { force: true }), DeniedError);
  await assert.rejects(guard.check("write", "symlink"), DeniedError);

  const control = scratch.createSandbox({ read: [".", "../outside"] }).guard();
  for (const name of [".env", "symlink"])
    assert.equal(await control.readFile(name, "utf8"), SECRET);
  assert.equal((await control.check("read", "symlink")).path, scratch.getPath("outside/secret"));
});

test("a failure has the code that node:fs would give it", async () => {
  const scratch = new Scratch();
  const sandbox = scratch.createSandbox();
  const guard = sandbox.guard();
  await assert.rejects(guard.readFile("absent"), {
    constructor: OsError,
    code: "ENOENT",
    errno: -2,
    path: "absent",
  });
  await assert.rejects(guard.readFile("."), { code: "EISDIR" });
  scratch.writeFile("ws/sparse", "");
  fs.truncateSync(scratch.getPath("ws/sparse"), 2 ** 31);
  await assert.rejects(guard.readFile("sparse"), { code: "EFBIG" });
  await sandbox.close();
  await assert.rejects(guard.exists("."), { constructor: PolicyError, message: /closed/ });
});

test("the first operation runs the re-gate", async () => {
  const scratch = new Scratch();
  fs.symlinkSync("../outside", scratch.getPath("ws/data"));
  await assert.rejects(
    scratch.createSandbox({ read: "data" }).guard().readdir("data"),
    RefusedError,
  );
});
