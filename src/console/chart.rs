//! The overview's charts, as the coordinates of an SVG.

use indicatif::HumanCount;

use super::record::Record;

const WIDTH: f64 = 600.0;
const HEIGHT: f64 = 100.0;

pub struct Chart {
    /// The value at the top edge.
    pub top: String,
    /// A path of bars for each series.
    pub paths: Vec<String>,
    pub is_empty: bool,
}

impl Chart {
    /// One bar for each of `steps`, in each of the `series` that they have.
    pub fn of(steps: &[Record], series: &[&str]) -> Self {
        let most = steps.iter().flat_map(|step| series.iter().map(|name| step.number(name))).fold(0.0, f64::max);
        let magnitude = 10f64.powf(most.max(1.0).log10().floor());
        let top = [1.0, 2.0, 5.0]
            .map(|factor| factor * magnitude)
            .into_iter()
            .find(|&top| top >= most)
            .unwrap_or(10.0 * magnitude);
        let pitch = WIDTH / steps.len().max(1) as f64;
        let path = |name: &&str| {
            let bar = |(index, step): (usize, &Record)| {
                let height = (step.number(name) / top * HEIGHT).max(1.0);
                format!("M{:.1} {HEIGHT}v-{height:.1}h{:.1}v{height:.1}z", index as f64 * pitch, pitch * 0.8)
            };
            steps.iter().enumerate().filter(|(_, step)| step.has(name)).map(bar).collect()
        };
        Self {
            top: HumanCount(top as u64).to_string(),
            paths: series.iter().map(path).collect(),
            is_empty: most == 0.0,
        }
    }
}
