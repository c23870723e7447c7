//! The data for the charts that the page's script draws.

use itertools::Itertools;
use serde::Serialize;
use vramscope_report::{Bytes, Device, Plan, Point, Report, Run, Timeline};

use crate::{blocks, grid};

#[derive(Serialize)]
pub struct Chart {
    title: String,
    /// `timeline`, `curves` or `points`.
    kind: &'static str,
    /// `bytes`, `seconds`, `rate` or `dollars`.
    unit: &'static str,
    x_name: &'static str,
    x: Vec<f64>,
    series: Vec<Series>,
    /// Horizontal lines.
    levels: Vec<Level>,
}

#[derive(Serialize)]
struct Level {
    name: &'static str,
    value: Bytes,
}

/// The card's capacity, and what is left of it for PyTorch's allocator.
fn levels(device: &Device) -> Vec<Level> {
    let beside = device.overhead() + device.neighbours.unwrap_or_default().taken();
    let room = device.capacity.filter(|_| beside > Bytes::ZERO).map(|all| all.saturating_sub(beside));
    let levels = [("capacity", device.capacity), ("room for the allocator", room)];
    levels.into_iter().filter_map(|(name, value)| Some(Level { name, value: value? })).collect()
}

#[derive(Serialize)]
struct Series {
    name: String,
    values: Vec<Option<f64>>,
}

/// `shown` is the run that the page is about, if it is about one.
pub fn all(report: &Report, shown: Option<&Run>) -> Vec<Chart> {
    if let Some(plans) = &report.plans {
        return Vec::from_iter(costs(plans));
    }
    if let Some(chart) = latencies(report) {
        return vec![chart];
    }
    if blocks::is_sweep(report) {
        return curves(report);
    }
    let is_charted = |run: &&Run| match shown {
        Some(shown) => std::ptr::eq(shown, *run) || (run.what_if.is_some() && run.file == shown.file),
        None => report.runs.len() == 2 && report.diff.is_some(),
    };
    report.runs.iter().filter(is_charted).filter_map(|run| timeline(run, shown.is_none())).collect()
}

fn timeline(run: &Run, name_the_file: bool) -> Option<Chart> {
    let device = run.main_device()?;
    let Timeline { events_per_point, points, .. } = &device.detail.timeline;
    let series = |name: &str, read: fn(&Point) -> u64| Series {
        name: name.into(),
        values: points.iter().map(|point| Some(read(point) as f64)).collect(),
    };
    let title = match (&run.what_if, &run.file) {
        (Some(what_if), _) => format!("With {what_if}"),
        (None, Some(file)) if name_the_file => file.clone(),
        _ if run.boundless.is_some() => "Memory over the run, on a card with no limit".into(),
        _ => "Memory over the run".into(),
    };
    let reserved = device.peak_reserved.map(|_| series("reserved", |point| point.reserved));
    (points.len() > 1).then(|| Chart {
        title,
        kind: "timeline",
        unit: "bytes",
        x_name: if run.source.is_recording() { "event" } else { "allocation" },
        x: (0..points.len() as u64).map(|index| (index * events_per_point) as f64).collect(),
        series: reserved.into_iter().chain([series("allocated", |point| point.allocated)]).collect(),
        levels: levels(device),
    })
}

/// Points with a colour for each name. Each is a name, an x and a y.
fn scatter(
    title: &str,
    unit: &'static str,
    x_name: &'static str,
    mut points: Vec<(String, f64, f64)>,
) -> Option<Chart> {
    points.sort_by(|one, other| one.1.total_cmp(&other.1));
    let series = |name: &String| Series {
        name: name.clone(),
        values: points.iter().map(|(own, _, y)| (own == name).then_some(*y)).collect(),
    };
    (!points.is_empty()).then(|| Chart {
        title: title.into(),
        kind: "points",
        unit,
        x_name,
        x: points.iter().map(|point| point.1).collect(),
        series: points.iter().map(|point| &point.0).unique().map(series).collect(),
        levels: Vec::new(),
    })
}

fn costs(plans: &[Plan]) -> Option<Chart> {
    let point = |plan: &Plan| {
        let hours = plan.total?.seconds / 3600.0;
        Some((plan.gpu.clone(), hours, plan.dollars.map_or(hours * f64::from(plan.count), |it| it.likely)))
    };
    let is_priced = plans.first()?.dollars.is_some();
    let (title, unit) =
        if is_priced { ("Cost against time", "dollars") } else { ("Card-hours against time", "rate") };
    scatter(title, unit, "hours", plans.iter().filter_map(point).collect())
}

fn latencies(report: &Report) -> Option<Chart> {
    let speeds = report.runs.iter().filter_map(|run| Some((run, run.server()?.speed.as_ref()?)));
    let points = speeds.flat_map(|(run, speed)| {
        let name = blocks::serving_speed::name(run).unwrap_or("each token".into());
        speed.loads.iter().map(move |load| (name.clone(), load.tokens_per_s, load.per_token.seconds))
    });
    scatter("Each token's latency against throughput", "seconds", "tokens a second", points.collect())
}

/// A quantity that a sweep varies.
struct Axis {
    name: &'static str,
    /// It gives 0 if the run has none.
    read: fn(&Run) -> u64,
}

const BATCH: Axis = Axis { name: "batch", read: |run| run.batch.unwrap_or(0) };
const LENGTH: Axis = Axis { name: "length", read: |run| run.length.unwrap_or(0) };
const AXES: [Axis; 6] = [
    LENGTH,
    Axis { name: "width", read: |run| run.media.image_size.unwrap_or(0) },
    Axis { name: "height", read: |run| run.media.image_height.unwrap_or(0) },
    Axis { name: "frames", read: |run| run.media.frames.unwrap_or(0) },
    Axis { name: "seconds", read: |run| run.media.audio_seconds.map_or(0, |seconds| seconds.ceil() as u64) },
    BATCH,
];

impl Axis {
    /// Each value once, in ascending order.
    fn values(&self, runs: &[&Run]) -> Vec<u64> {
        runs.iter().map(|run| (self.read)(run)).sorted().dedup().collect()
    }
}

/// A chart's title, its unit, and how to read its figure from a run.
type Curve = (&'static str, &'static str, fn(&Run) -> Option<f64>);

const PEAK_ALLOCATED: &str = "Peak allocated";

const CURVES: [Curve; 6] = [
    ("Median latency", "seconds", |run| Some(run.timing.as_ref()?.eager?.median)),
    ("Tokens a second", "rate", |run| run.timing.as_ref()?.eager?.tokens_per_s),
    (PEAK_ALLOCATED, "bytes", |run| Some(run.boundless.as_ref().or(grid::finished(run))?.peak().0 as f64)),
    ("Estimated tokens a second", "rate", |run| run.estimated_timing.as_ref()?.tokens_per_s),
    ("Estimated sequences a second", "rate", |run| {
        run.estimated_timing.as_ref().filter(|timing| timing.tokens_per_s.is_none())?.sequences_per_s
    }),
    ("Peak resident", "bytes", |run| Some(run.peak_resident()?.0 as f64)),
];

/// Curves against the first size that varies, with a line for each value of the second. With three, there are none.
fn curves(report: &Report) -> Vec<Chart> {
    let cells: Vec<_> = report.runs.iter().filter(|run| run.gpu.is_none() && run.batch.is_some()).collect();
    let varying: Vec<_> = AXES.iter().filter(|axis| axis.values(&cells).len() > 1).collect();
    let (x_axis, series_axis) = match varying[..] {
        [only] => (only, if only.name == BATCH.name { &LENGTH } else { &BATCH }),
        [first, second] => (first, second),
        _ => return Vec::new(),
    };
    let chart = |(title, unit, figure): Curve| {
        // Throughput is what a larger batch is for.
        let is_by_batch = unit == "rate" && series_axis.name == BATCH.name && varying.len() == 2;
        let (x_axis, series_axis) = if is_by_batch { (series_axis, x_axis) } else { (x_axis, series_axis) };
        let x = x_axis.values(&cells);
        let mut series = Vec::new();
        for fixed in series_axis.values(&cells) {
            let at =
                |x: u64| cells.iter().find(|run| (x_axis.read)(run) == x && (series_axis.read)(run) == fixed);
            series.push(Series {
                name: if fixed == 0 { title.to_lowercase() } else { format!("{} {fixed}", series_axis.name) },
                values: x.iter().map(|&x| figure(at(x)?)).collect(),
            });
        }
        let device = cells.iter().find_map(|run| run.fullest()).filter(|_| title == PEAK_ALLOCATED);
        let levels = device.map(levels).unwrap_or_default();
        let x = x.into_iter().map(|value| value as f64).collect();
        Chart { title: title.into(), kind: "curves", unit, x_name: x_axis.name, x, series, levels }
    };
    let has_points = |chart: &Chart| {
        chart.x.len() > 1 && chart.series.iter().flat_map(|line| &line.values).any(Option::is_some)
    };
    CURVES.map(chart).into_iter().filter(has_points).collect()
}
