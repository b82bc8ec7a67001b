//! Runs the cases that were asked for, and prints their medians.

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
        let is_wanted =
            |name: &str| self.names.is_empty() || self.names.iter().any(|it| format!("{title}/{name}").contains(it));
        cases.retain(|(name, _)| is_wanted(name) && !(self.alone && name.contains("Debezium")));
        if cases.is_empty() {
            return;
        }
        let runs: Vec<Vec<_>> = (0..self.runs).map(|_| cases.iter().map(|(_, measure)| measure()).collect()).collect();
        let sorted = |row: usize, column: usize| {
            let mut figures: Vec<f64> = runs.iter().map(|run| run[row][column]).collect();
            figures.sort_by(f64::total_cmp);
            [0, self.runs / 2, self.runs - 1].map(|index| figures[index])
        };
        let shown = |figure: f64| format!("{figure:.*}", if figure < 100.0 { 2 } else { 0 });
        println!("\n| {title} | {} |", columns.join(" | "));
        for (row, (name, _)) in cases.iter().enumerate() {
            let cell = |column| match sorted(row, column) {
                [_, median, _] if median.is_nan() => String::new(),
                [least, median, most] => {
                    let ratio = (compared && row > 0).then(|| format!(" = {:.2}x", median / sorted(0, column)[1]));
                    format!("{} ({} to {}){}", shown(median), shown(least), shown(most), ratio.unwrap_or_default())
                }
            };
            println!("| {name} | {} |", (0..N).map(cell).collect::<Vec<_>>().join(" | "));
        }
    }
}
