//! Markdown tables of medians, and of the ratios for which targets are defined.

use std::fmt;

use crate::measure::Medians;

#[derive(Clone, Copy)]
pub enum Unit {
    Milliseconds,
    Microseconds,
    PerSecond,
}

impl Unit {
    pub fn format_seconds(self, seconds: f64) -> String {
        format_number(match self {
            Unit::Milliseconds => seconds * 1e3,
            Unit::Microseconds => seconds * 1e6,
            Unit::PerSecond => seconds.recip(),
        })
    }
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    Under(f64),
    AtLeast(f64),
}

impl Bound {
    /// The target for equal cost, with a 10% tolerance for noise.
    pub const EQUAL_COST: Bound = Bound::AtMost(1.1);

    pub fn format_result(self, value: f64) -> String {
        let is_met = match self {
            Bound::AtMost(limit) => value <= limit,
            Bound::Under(limit) => value < limit,
            Bound::AtLeast(limit) => value >= limit,
        };
        format!("{} {}", format_number(value), if is_met { "met" } else { "**missed**" })
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Bound::AtMost(limit) => write!(f, "≤ {limit}"),
            Bound::Under(limit) => write!(f, "< {limit}"),
            Bound::AtLeast(limit) => write!(f, "≥ {limit}"),
        }
    }
}

/// Columns of medians. Each column is one interleaved run.
#[derive(Default)]
pub struct ResultTable {
    columns: Vec<(String, Medians)>,
}

impl ResultTable {
    pub fn push(&mut self, heading: impl Into<String>, medians: Medians) {
        self.columns.push((heading.into(), medians));
    }

    pub fn headings(&self) -> Vec<&str> {
        self.columns.iter().map(|(heading, _)| heading.as_str()).collect()
    }

    /// Returns the median of case `name` in each column, or `None` if it was absent or failed.
    pub fn get_row(&self, name: &str) -> Vec<Option<f64>> {
        let find_median = |medians: &Medians| {
            medians.iter().find(|entry| entry.0 == name)?.1.as_ref().ok().copied()
        };
        self.columns.iter().map(|(_, medians)| find_median(medians)).collect()
    }

    pub fn compute_ratios(&self, numerator: &str, denominator: &str) -> Vec<Option<f64>> {
        self.get_row(numerator)
            .into_iter()
            .zip(self.get_row(denominator))
            .map(|(left, right)| Some(left? / right?))
            .collect()
    }

    /// Returns the median of case `name` minus that of case `base`, for each column.
    pub fn compute_overheads(&self, name: &str, base: &str) -> Vec<Option<f64>> {
        self.get_row(name)
            .into_iter()
            .zip(self.get_row(base))
            .map(|(left, right)| Some(left? - right?))
            .collect()
    }

    pub fn print(&self, corner_label: &str, unit: Unit) {
        print_header([corner_label].into_iter().chain(self.headings()));
        for (name, _) in self.columns.iter().take(1).flat_map(|(_, medians)| medians) {
            let cells = self.get_row(name).into_iter();
            print_row(
                name,
                cells.map(|cell| {
                    cell.map_or("fails".into(), |seconds| unit.format_seconds(seconds))
                }),
            );
        }
        for (heading, medians) in &self.columns {
            for (name, error) in
                medians.iter().filter_map(|entry| Some((&entry.0, entry.1.as_ref().err()?)))
            {
                let reason = format!("{error:#}").replace('\n', " ");
                println!("\n{name} fails at {heading}: {reason:.200}");
            }
        }
    }

    /// Prints the header of this table's target comparison, and returns a printer for its rows.
    pub fn print_target_header(&self) -> TargetTable<'_> {
        print_header(["ratio", "target"].into_iter().chain(self.headings()));
        TargetTable(self)
    }
}

pub struct TargetTable<'a>(&'a ResultTable);

impl TargetTable<'_> {
    pub fn print_comparison(&self, numerator: &str, denominator: &str, bound: Bound) {
        print_target(
            &format!("{numerator} ÷ {denominator}"),
            bound,
            &self.0.compute_ratios(numerator, denominator),
        );
    }
}

/// Prints one row that compares `values` with `bound`. Prints nothing if every value is `None`, as
/// for a peer that is not installed.
pub fn print_target(label: &str, bound: Bound, values: &[Option<f64>]) {
    if values.iter().any(Option::is_some) {
        let cells = values
            .iter()
            .map(|value| value.map_or("–".into(), |value| bound.format_result(value)));
        print_row(label, [bound.to_string()].into_iter().chain(cells));
    }
}

pub fn print_header<'a>(headings: impl IntoIterator<Item = &'a str>) {
    let headings: Vec<_> = headings.into_iter().collect();
    println!("\n| {} |\n| --- |{}", headings.join(" | "), " ---: |".repeat(headings.len() - 1));
}

pub fn print_row(name: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {name} | {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
}

/// Formats `value` with about three significant digits.
pub fn format_number(value: f64) -> String {
    match value.abs() {
        ..10.0 => format!("{value:.2}"),
        _ if value < 100.0 => format!("{value:.1}"),
        _ => format_thousands(value.round() as usize),
    }
}

/// Formats `number` with commas as thousands separators.
pub fn format_thousands(number: usize) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", format_thousands(thousands), number % 1000),
    }
}
