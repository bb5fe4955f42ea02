//! Measures the overhead of a jail, and of its broker, on real workloads.

mod operations;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::jail::JailSpec;
use crate::measure::{self, BenchmarkCase, Schedule, time_call};
use crate::peer::Peer::Sandlock;
use crate::table::{Bound, ResultTable, Unit, format_thousands, print_target};
use crate::{Options, get_core_count};

const UNCONFINED: &str = "unconfined";
const NO_BROKER: &str = "pinfold, no broker";
const BROKER: &str = "pinfold, broker";

const MAKEFILE: &str = "\
CFLAGS = -O1 -Wall
program: $(patsubst %.c,%.o,$(wildcard src/*.c))
\t$(CC) -o $@ $^ -lm
clean:
\trm -f program src/*.o
";

const HEADERS: &str = "ctype errno fcntl inttypes math pthread signal stdio stdlib string \
                       sys/socket sys/stat sys/wait time unistd";

/// Template of a C translation unit. `NAME` is replaced by the function name.
const UNIT_TEMPLATE: &str = r#"
static int compare(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

double NAME(const char *path) {
    char *lines[256], line[512];
    size_t count = 0;
    FILE *file = fopen(path, "r");
    if (!file)
        return -errno;
    while (count < 256 && fgets(line, sizeof line, file))
        lines[count++] = strdup(line);
    fclose(file);
    qsort(lines, count, sizeof *lines, compare);
    double score = 0;
    for (size_t i = 0; i < count; free(lines[i++]))
        for (const char *c = lines[i]; *c; c++)
            score += isalpha((unsigned char)*c) ? sqrt(*c + i) : log1p(i);
    return score;
}
"#;

pub fn run(options: &Options, scratch: &Path) -> Result<()> {
    let (unit_count, file_count) = options.select_by_mode((40, 10_000), (8, 1000));
    println!(
        "\n## Work\n\n`make -j{}` of Lua 5.4 and of {unit_count} tiny C files that are",
        get_core_count()
    );
    println!(
        "nearly all headers, and `git checkout` and `grep -r` of {} files, start-up included.",
        format_thousands(file_count)
    );
    println!("pinfold has `--write .`, and for the broker `--deny .env --deny-write .git/hooks`.");
    println!("sandlock denies all access to both.");
    let build_schedule = |rounds| Schedule {
        time_budget: Duration::from_secs(options.select_by_mode(9, 1)),
        ..Schedule::with_rounds(options.select_by_mode(rounds, 1))
    };
    let mut table = ResultTable::default();

    let make_argv = ["make", &format!("-j{}", get_core_count())];
    create_and_enter_project(&scratch.join("lua"))?;
    copy_lua(&options.lua)?;
    let lua_schedule = Schedule {
        time_budget: Duration::from_secs(options.select_by_mode(22, 1)),
        ..build_schedule(7)
    };
    table.push(
        "Lua",
        lua_schedule.run(build_workload_cases(
            options,
            &["make", "clean"],
            &make_argv,
            "program",
        )?)?,
    );

    create_and_enter_project(&scratch.join("headers"))?;
    write_sources(unit_count)?;
    table.push(
        "headers",
        build_schedule(7).run(build_workload_cases(
            options,
            &["make", "clean"],
            &make_argv,
            "program",
        )?)?,
    );

    create_and_enter_project(&scratch.join("checkout"))?;
    commit_files(file_count)?;
    let [checkout_empty, checkout_full] =
        ["empty", "full"].map(|branch| ["git", "checkout", "-q", branch]);
    let cases = build_workload_cases(options, &checkout_empty, &checkout_full, "d0/f0")?;
    table.push("checkout", build_schedule(5).run(cases)?);

    run_setup_command(&checkout_full)?;
    let grep_argv = ["grep", "-r", "--exclude=.env", "--exclude-dir=.git", "file 0", "."];
    let cases =
        build_cases(options, &grep_argv, |command| time_call(|| measure::run_command(command)))?;
    table.push("grep", build_schedule(7).run(cases)?);

    table.print("median ms", Unit::Milliseconds);
    table.print_target_header();
    for (name, limit) in [(NO_BROKER, 1.02), (BROKER, 1.1)] {
        let lua_ratio = table.compute_ratios(name, UNCONFINED)[0];
        print_target(
            &format!("{name} ÷ {UNCONFINED}"),
            Bound::AtMost(limit),
            &[lua_ratio, None, None, None],
        );
    }
    let get_overheads = |name| table.compute_overheads(name, UNCONFINED).into_iter();
    // The ratio is undefined if sandlock's measured overhead is not positive.
    let divide = |(broker, sandlock): (Option<f64>, Option<f64>)| {
        Some(broker? / sandlock.filter(|overhead| *overhead > 0.0)?)
    };
    let ratios: Vec<_> =
        get_overheads(BROKER).zip(get_overheads(Sandlock.name())).map(divide).collect();
    print_target("time added by the broker ÷ by sandlock", Bound::AtMost(0.5), &ratios);
    let checkout_ratio = table.compute_ratios(BROKER, UNCONFINED)[2];
    let label = format!("{BROKER} ÷ {UNCONFINED}");
    print_target(&label, Bound::AtMost(2.5), &[None, None, checkout_ratio, None]);
    create_and_enter_project(&scratch.join("operations"))?;
    operations::run(options)
}

pub fn copy_lua(sources: &Path) -> Result<()> {
    fs::create_dir_all("src")?;
    for entry in fs::read_dir(sources)? {
        let entry = entry?;
        fs::copy(entry.path(), Path::new("src").join(entry.file_name()))?;
    }
    fs::write(
        "src/lua.c",
        "#include \"lauxlib.h\"\nint main(void) { return !luaL_newstate(); }\n",
    )?;
    Ok(fs::write("Makefile", MAKEFILE.replace("-O1", "-O2"))?)
}

/// Builds cases that time `argv`, which must create `output_path`. Before each run, `cleanup_argv`
/// removes that path outside the measured time.
fn build_workload_cases<'a>(
    options: &Options,
    cleanup_argv: &'a [&str],
    argv: &[&str],
    output_path: &'a str,
) -> Result<Vec<BenchmarkCase<'a>>> {
    build_cases(options, argv, move |command| {
        run_setup_command(cleanup_argv)?;
        ensure!(!fs::exists(output_path)?, "{cleanup_argv:?} did not remove {output_path}");
        let elapsed = time_call(|| measure::run_command(command))?;
        ensure!(fs::exists(output_path)?, "{output_path} was not created");
        Ok(elapsed)
    })
}

/// Builds one case per sandbox configuration, each running `argv` in the working directory.
fn build_cases<'a>(
    options: &Options,
    argv: &[impl AsRef<OsStr>],
    sample: impl Fn(&mut Command) -> Result<Duration> + Copy + 'a,
) -> Result<Vec<BenchmarkCase<'a>>> {
    let project = env::current_dir()?;
    let spec = JailSpec { read: vec![env::current_exe()?], write: vec![project.clone()] };
    let build_case = |name, mut command: Command| {
        // Keep every case's temporary files on the same filesystem.
        command.args(["HOME", "TMPDIR"].map(|name| format!("{name}={}/tmp", project.display())));
        command.args(argv);
        BenchmarkCase::new(name, move || sample(&mut command))
    };
    let build_jailed_case = |name, mut launcher: Command, denies: &[&str]| {
        launcher.args(denies).args(["--", "/usr/bin/env"]);
        build_case(name, launcher)
    };
    let build_pinfold_command = || spec.build_pinfold_command(options, None);
    let mut cases = vec![
        build_case(UNCONFINED, Command::new("/usr/bin/env")),
        build_jailed_case(NO_BROKER, build_pinfold_command(), &[]),
        build_jailed_case(
            BROKER,
            build_pinfold_command(),
            &["--deny", ".env", "--deny-write", ".git/hooks"],
        ),
    ];
    if let Some(mut sandlock) = Sandlock.build_command(options, &spec)? {
        for denied in [".env", ".git/hooks"] {
            sandlock.arg("--fs-deny").arg(project.join(denied));
        }
        cases.push(build_jailed_case(Sandlock.name(), sandlock, &[]).mark_as_peer());
    }
    Ok(cases)
}

fn run_setup_command(argv: &[&str]) -> Result<()> {
    measure::run_command(Command::new(argv[0]).args(&argv[1..]))
}

/// Creates a git repository in `directory` with the paths to deny, and changes into it.
fn create_and_enter_project(directory: &Path) -> Result<()> {
    fs::create_dir_all(directory.join("tmp"))?;
    env::set_current_dir(directory)?;
    run_setup_command(&["git", "init", "-q", "-b", "empty"])?;
    // Automatic maintenance would run in the background during the measurements.
    for (key, value) in [
        ("gc.auto", "0"),
        ("maintenance.auto", "false"),
        ("user.name", "bench"),
        ("user.email", "bench@example.invalid"),
    ] {
        run_setup_command(&["git", "config", key, value])?;
    }
    fs::create_dir_all(".git/hooks")?;
    Ok(fs::write(".env", "TOKEN=dummy\n")?)
}

fn write_sources(unit_count: usize) -> Result<()> {
    let includes: String =
        HEADERS.split(' ').map(|header| format!("#include <{header}.h>\n")).collect();
    fs::create_dir("src")?;
    for name in (1..unit_count).map(|index| format!("unit{index}")) {
        fs::write(
            format!("src/{name}.c"),
            includes.clone() + &UNIT_TEMPLATE.replace("NAME", &name),
        )?;
    }
    fs::write("src/main.c", includes + "int main(void) { return puts(\"built\") < 0; }\n")?;
    Ok(fs::write("Makefile", MAKEFILE)?)
}

/// Creates the branch `empty`, and the branch `full` with `file_count` files.
fn commit_files(file_count: usize) -> Result<()> {
    run_setup_command(&["git", "commit", "-q", "--allow-empty", "-m", "Nothing"])?;
    run_setup_command(&["git", "checkout", "-q", "-b", "full"])?;
    for index in 0..file_count {
        let directory = format!("d{}", index / 100);
        fs::create_dir_all(&directory)?;
        fs::write(format!("{directory}/f{index}"), format!("line of file {index}\n").repeat(50))?;
    }
    run_setup_command(&["git", "add", "d*"])?;
    run_setup_command(&["git", "commit", "-q", "-m", "Everything"])?;
    // Pack the objects, as in a fresh clone.
    run_setup_command(&["git", "repack", "-adq", "--window=0"])
}
