//! The report as one page that needs no network. The template escapes all text.

mod charts;
mod pictures;

use minijinja::{Environment, Value, context};
use vramscope_report::Report;

use crate::{blocks, grid, headline, notes, subject};

pub fn html(report: &Report) -> String {
    let mut templates = Environment::new();
    templates.set_trim_blocks(true);
    templates.set_lstrip_blocks(true);
    // The name's ending is what turns escaping on.
    let page =
        templates.render_named_str("report.html", include_str!("../../page/report.html"), content(report));
    page.expect("the template is valid")
}

fn content(report: &Report) -> Value {
    let shown = blocks::worst(report)
        .or(report.runs.first())
        .filter(|run| run.gpu.is_none() || run.serving.is_none())
        .filter(|_| {
            report.diff.is_none()
                && report.search.is_none()
                && !blocks::is_sweep(report)
                && report.maxima.len() < 2
        });
    let device = shown.and_then(|run| run.main_device());
    let trusted = |parts: &[&str]| Value::from_safe_string(parts.concat());
    context! {
        style => trusted(&[include_str!("../../page/uplot/uPlot.min.css"), include_str!("../../page/report.css")]),
        script => trusted(&[include_str!("../../page/uplot/uPlot.iife.min.js"), include_str!("../../page/report.js")]),
        answers => headline::answers(report),
        subject => subject::lines(report),
        charts => charts::all(report, shown),
        sweep => blocks::is_sweep(report).then(|| sweep(report)),
        blocks => blocks::body(report),
        flame => device.map(|device| pictures::flame(&device.detail.flame)),
        segments => device.map(pictures::segments),
        caveats => notes::caveats(report),
        assumed => notes::assumptions(report),
        setup => notes::setup(report),
    }
}

fn sweep(report: &Report) -> Value {
    context! { table => grid::whole(report), fit => pictures::fit_grid(report), footnote => grid::footnote(report) }
}
