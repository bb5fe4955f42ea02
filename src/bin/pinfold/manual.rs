//! `pinfold man` and `pinfold completions`.

use std::io;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::Outcome;
use crate::args::Action;
use crate::output::{os_error, print_stdout};

pub fn print_completions(shell: Shell) -> Outcome {
    // clap_complete panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Action::command(), "pinfold", &mut script);
    print_stdout(script).map(|()| 0)
}

pub fn print_man_page() -> Outcome {
    let mut command = Action::command().disable_help_subcommand(true);
    command.build();
    print_stdout(render_page(&command).map_err(|cause| os_error("write the manual page", cause))?)
        .map(|()| 0)
}

/// Renders one page, with a section for each subcommand.
fn render_page(command: &Command) -> io::Result<String> {
    let (man, mut head) = (Man::new(command.clone()), Vec::new());
    man.render_title(&mut head)?;
    man.render_name_section(&mut head)?;
    man.render_synopsis_section(&mut head)?;
    let mut page = String::from_utf8_lossy_owned(head) + &render_examples(command, ".SH");
    render_sections(command, &mut page)?;
    Ok(page)
}

fn render_sections(parent: &Command, page: &mut String) -> io::Result<()> {
    for command in parent.get_subcommands() {
        if command.has_subcommands() {
            render_sections(command, page)?;
            continue;
        }
        let (man, mut body) = (Man::new(command.clone()), Vec::new());
        man.render_description_section(&mut body)?;
        man.render_options_section(&mut body)?;
        let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
        *page +=
            &format!(".SH \"{}\"\n", command.get_bin_name().unwrap_or_default().to_uppercase());
        *page += &format!("\\fB{}\\fR\n", escape_roff(&usage));
        *page += &String::from_utf8_lossy(&body).replace("\n.SH ", "\n.SS ");
        *page += &render_examples(command, ".SS");
    }
    Ok(())
}

/// Renders each titled paragraph of `after_help` as a section with its line breaks preserved.
fn render_examples(command: &Command, heading: &str) -> String {
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let paragraphs = text.split("\n\n").filter_map(|paragraph| paragraph.split_once(":\n"));
    let render = |(title, lines): (&str, &str)| {
        format!("{heading} \"{}\"\n.nf\n{}\n.fi\n", title.to_uppercase(), escape_roff(lines))
    };
    paragraphs.map(render).collect()
}

/// Escapes `-` and `~`, which roff would replace with typographic characters.
fn escape_roff(text: &str) -> String {
    text.replace('-', r"\-").replace('~', r"\(ti")
}
