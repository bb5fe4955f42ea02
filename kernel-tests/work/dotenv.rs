//! Tools that load `.env` unasked, under `--redact` and `--deny`.

use super::tools::{ToolFixture, for_each_tool_fixture};
use crate::support::{SECRET, assert_contains};

/// `script` prints the value of `VITE_KEY` in `.env`, or else `unset`.
fn verify_loader(fixture: &ToolFixture, script: &str) {
    fixture.shell.scratch.write_file("home/project/.env", format!("VITE_KEY={SECRET}\n"));
    assert_contains(fixture.run_in_jail("", script).expect_success(), SECRET);
    let stdout = fixture.run_in_jail("--redact .env", script).expect_success();
    assert!(stdout.contains("unset") && !stdout.contains(SECRET), "{stdout}");
    let explanation = fixture.run_in_jail("--deny .env --explain", script).expect_failure();
    assert_contains(explanation, "--redact ");
}

#[test]
fn vite_builds_without_the_redacted_secret() {
    for_each_tool_fixture(|fixture| {
        (fixture.shell.scratch)
            .write_file("home/project/package.json", "{}")
            .write_file("home/project/index.html", "<script type=module src=./main.js></script>")
            .write_file("home/project/main.js", "console.log(import.meta.env.VITE_KEY ?? 'unset')");
        verify_loader(fixture, "vite build --logLevel error; cat dist/assets/*.js");
    });
}

#[test]
fn python_dotenv_loads_without_the_redacted_secret() {
    for_each_tool_fixture(|fixture| {
        let program =
            "import dotenv, os; dotenv.load_dotenv(); print(os.getenv('VITE_KEY', 'unset'))";
        fixture.shell.scratch.write_file("home/project/main.py", program);
        verify_loader(fixture, "/usr/bin/python3 main.py");
    });
}
