//! Renders the start suite as an SVG bar chart: one row per case, one panel per grant count.

use std::fmt::{self, Write};

use crate::table::{ResultTable, Unit};

const LABEL_WIDTH: usize = 220;
const PANEL_WIDTH: usize = 165;
const MAX_BAR_LENGTH: f64 = 112.0;
const HEADER_HEIGHT: usize = 62;
const ROW_HEIGHT: usize = 22;

// Mid tones on a transparent background are legible on light and dark pages. An embedded image does
// not inherit the page's theme.
const TEXT_COLOR: &str = "#747d88";
const PINFOLD_COLOR: &str = "#2f81f7";
const PEER_COLOR: &str = "#8b949e";

const TITLE: &str = "Milliseconds to run /bin/true in a new jail (lower is better)";

pub fn render_svg(
    table: &ResultTable,
    pinfold_cases: &[String],
    peer_cases: &[&str],
) -> Result<String, fmt::Error> {
    let pinfold_cases = pinfold_cases
        .iter()
        .map(|name| (format!("pinfold {name}"), PINFOLD_COLOR, table.get_row(name)));
    let peer_cases =
        peer_cases.iter().map(|name| (name.to_string(), PEER_COLOR, table.get_row(name)));
    let rows: Vec<_> =
        pinfold_cases.chain(peer_cases).filter(|row| row.2.iter().any(Option::is_some)).collect();
    let headings = table.headings();
    let (width, height) =
        (LABEL_WIDTH + PANEL_WIDTH * headings.len(), HEADER_HEIGHT + ROW_HEIGHT * rows.len() + 26);

    let mut svg = String::new();
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img" font-family="system-ui, sans-serif" font-size="13" fill="{TEXT_COLOR}">
<title>{TITLE}</title>
<text x="4" y="20" font-size="15" font-weight="600">{TITLE}</text>
<text x="{LABEL_WIDTH}" y="{}" font-size="11">Each panel has its own linear scale. A pointed bar exceeds the scale.</text>"#,
        height - 6
    )?;
    for (row_index, (name, color, _)) in rows.iter().enumerate() {
        let (x, y, name) =
            (LABEL_WIDTH - 10, HEADER_HEIGHT + row_index * ROW_HEIGHT + 12, name.replace('`', ""));
        let fill = if *color == PINFOLD_COLOR { PINFOLD_COLOR } else { TEXT_COLOR };
        writeln!(svg, r#"<text x="{x}" y="{y}" text-anchor="end" fill="{fill}">{name}</text>"#)?;
    }
    for (column, heading) in headings.iter().enumerate() {
        let x = LABEL_WIDTH + column * PANEL_WIDTH;
        writeln!(
            svg,
            r#"<text x="{x}" y="{}" font-weight="600">{heading}</text>"#,
            HEADER_HEIGHT - 12
        )?;
        let scale = compute_scale(rows.iter().filter_map(|row| row.2[column]).collect());
        for (row_index, (_, color, times)) in rows.iter().enumerate() {
            render_bar(
                &mut svg,
                (x, HEADER_HEIGHT + row_index * ROW_HEIGHT),
                color,
                times[column],
                scale,
            )?;
        }
    }
    Ok(svg + "</svg>\n")
}

/// Returns the time that corresponds to a full-length bar. It is capped at three times the median,
/// so that one outlier does not make the other bars too short to compare.
fn compute_scale(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() - 1].min(times[times.len() / 2] * 3.0)
}

fn render_bar(
    svg: &mut String,
    (x, y): (usize, usize),
    color: &str,
    time: Option<f64>,
    scale: f64,
) -> fmt::Result {
    let Some(time) = time else {
        return writeln!(svg, r#"<text x="{x}" y="{}">fails</text>"#, y + 12);
    };
    let length = (time / scale).min(1.0) * MAX_BAR_LENGTH;
    let (end_cap, gap) = if time > scale { ("l6 7l-6 7", 10.0) } else { ("v14", 5.0) };
    writeln!(svg, r#"<path d="M{x} {y}h{length:.1}{end_cap}H{x}z" fill="{color}"/>"#)?;
    let (x, label) = (x as f64 + length + gap, Unit::Milliseconds.format_seconds(time));
    writeln!(svg, r#"<text x="{x:.1}" y="{}" font-size="12">{label}</text>"#, y + 12)
}
