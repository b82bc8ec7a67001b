//! Runs the cases that were asked for, and prints their medians.

use std::fmt;

use crate::binaries::IN_USE;
use crate::support::Binary;

const NOT_IN_THE_RELEASE: [&str; 15] = [
    "console",
    "idle databases",
    "debezium format: into a queue",
    "debezium format: discarding",
    "debezium format with schemas: into a queue",
    "debezium format with schemas: discarding",
    "tracing and masking",
    "trace search",
    "pattern",
    "transaction fields",
    "coalescing",
    "scheduled",
    "documents",
    "changed orders",
    "document latency",
];

/// Measures once. A figure that does not apply is NaN.
pub type Case<'a, const N: usize> = (String, Box<dyn Fn() -> [f64; N] + 'a>);

pub fn case<'a, const N: usize>(name: impl Into<String>, measure: impl Fn() -> [f64; N] + 'a) -> Case<'a, N> {
    (name.into(), Box::new(measure))
}

#[derive(clap::Parser)]
pub struct Bench {
    /// Each figure is the median of this many runs
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Multiplies the number of rows
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Leave Debezium out
    #[arg(long)]
    alone: bool,
    /// Measure the last release too, and give ratios to it. Leaves out Debezium and the servers alone
    #[arg(long)]
    beside: bool,
    /// Run only the cases whose TABLE/ROW contains one of these
    names: Vec<String>,
    #[arg(long, hide = true)]
    bench: bool,
}

impl Bench {
    pub fn rows(&self, usual: usize) -> usize {
        ((usual as f64 * self.scale) as usize / 1000).max(1) * 1000
    }

    /// The cases take turns, so that a slow minute falls on all. With `compared`, figures are also ratios to the first row's.
    pub fn table<const N: usize>(&self, title: &str, columns: [&str; N], compared: bool, mut cases: Vec<Case<'_, N>>) {
        cases.retain(|(name, _)| self.wants(title, name));
        if cases.is_empty() {
            return;
        }
        let measured = self.measure(&cases);
        let suffix = if self.beside { ", new / released" } else { "" };
        println!("\n| {title}{suffix} | {} |", columns.join(" | "));
        for (row, (name, _)) in cases.iter().enumerate() {
            let cell = |column| {
                let spread = |row: usize, binary: Binary| Spread::of(&measured[row][binary as usize], column);
                let own = spread(row, Binary::Current);
                if own.median.is_nan() {
                    String::new()
                } else if self.beside {
                    let released = spread(row, Binary::Released);
                    format!("{own} / {released} = {:.2}x", own.median / released.median)
                } else if compared && row > 0 && !spread(0, Binary::Current).median.is_nan() {
                    format!("{own} = {:.2}x", own.median / spread(0, Binary::Current).median)
                } else {
                    own.to_string()
                }
            };
            println!("| {name} | {} |", (0..N).map(cell).collect::<Vec<_>>().join(" | "));
        }
    }

    fn wants(&self, title: &str, name: &str) -> bool {
        let is_named = self.names.is_empty() || self.names.iter().any(|it| format!("{title}/{name}").contains(it));
        let is_only_for_this_release = name.ends_with(" alone") || name.starts_with("a pattern");
        let is_left_out =
            if name.contains("Debezium") { self.alone || self.beside } else { self.beside && is_only_for_this_release };
        is_named && !is_left_out && !(self.beside && NOT_IN_THE_RELEASE.contains(&title))
    }

    /// The runs of each case with each binary.
    fn measure<const N: usize>(&self, cases: &[Case<'_, N>]) -> Vec<[Vec<[f64; N]>; 2]> {
        let mut measured = vec![[Vec::new(), Vec::new()]; cases.len()];
        for run in 0..self.runs {
            for (row, (_, measure)) in cases.iter().enumerate() {
                let turns: &[Binary] = match (self.beside, (run + row) % 2) {
                    (false, _) => &[Binary::Current],
                    (true, 0) => &[Binary::Released, Binary::Current],
                    (true, _) => &[Binary::Current, Binary::Released],
                };
                for &binary in turns {
                    IN_USE.set(binary);
                    measured[row][binary as usize].push(measure());
                }
            }
        }
        measured
    }
}

struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    fn of<const N: usize>(runs: &[[f64; N]], column: usize) -> Self {
        let mut figures: Vec<f64> = runs.iter().map(|run| run[column]).collect();
        figures.sort_by(f64::total_cmp);
        Self { least: figures[0], median: figures[runs.len() / 2], most: figures[runs.len() - 1] }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let shown = |figure: f64| format!("{figure:.*}", if figure < 100.0 { 2 } else { 0 });
        write!(out, "{} ({} to {})", shown(self.median), shown(self.least), shown(self.most))
    }
}
