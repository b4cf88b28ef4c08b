//! The timeline as a picture.

use anyhow::Result;
use ebbpool::{GIB, KIB, MIB};
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::report::{Report, Sample};

const SIZE: (u32, u32) = (880, 360);
const POINTS: u32 = 400;
const EXECUTION: RGBColor = RGBColor(0xe6, 0x7e, 0x22);
const STORAGE: RGBColor = RGBColor(0x8e, 0xc1, 0xe3);
const UNREPORTED: RGBColor = RGBColor(0xc9, 0xce, 0xd4);
const INK: RGBColor = RGBColor(0x33, 0x3b, 0x44);
const FAINT: RGBColor = RGBColor(0x8a, 0x93, 0x9c);

pub(super) fn render(report: &Report) -> Result<String> {
    let samples: Vec<_> =
        report.samples.first().copied().into_iter().chain(report.resample(POINTS)).collect();
    let units = [(GIB, "GiB"), (MIB, "MiB")];
    let (unit, unit_name) =
        units.into_iter().find(|(unit, _)| report.size() >= 4 * unit).unwrap_or((KIB, "KiB"));
    let height = |bytes: u64| bytes as f64 / unit as f64;
    let curve = |bytes: fn(&Sample) -> u64| {
        samples.iter().map(move |sample| (sample.time.as_secs_f64(), height(bytes(sample))))
    };
    let (end, top) = (report.duration().as_secs_f64(), 1.3 * height(report.size()));
    let text = |size: u32| ("sans-serif", size).into_font().color(&INK);

    let mut svg = String::new();
    let root = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    root.fill(&WHITE)?;
    root.draw_text(&report.title, &text(17), (16, 14))?;
    let mut chart = ChartBuilder::on(&root)
        .margin_top(44)
        .margin_left(12)
        .margin_right(130)
        .x_label_area_size(48)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..end, 0.0..top)?;

    chart.draw_series(AreaSeries::new(
        curve(|s| s.unreported + s.storage + s.execution),
        0.0,
        EXECUTION,
    ))?;
    chart.draw_series(AreaSeries::new(curve(|s| s.unreported + s.storage), 0.0, STORAGE))?;
    chart.draw_series(AreaSeries::new(curve(|s| s.unreported), 0.0, UNREPORTED))?;
    let resident = curve(|s| s.resident).map(|(time, resident)| (time, resident.min(top)));
    chart.draw_series(LineSeries::new(resident, INK))?;
    chart
        .configure_mesh()
        .disable_mesh()
        .axis_style(FAINT)
        .label_style(text(15))
        .y_labels(6)
        .y_label_formatter(&|value| format!("{value}"))
        .x_desc("seconds")
        .y_desc(unit_name)
        .draw()?;

    let beside = text(15).pos(Pos::new(HPos::Left, VPos::Center));
    let limit = report.limit.map(|bytes| vec![(0.0, height(bytes)), (end, height(bytes))]);
    let levels = [
        ("budget", curve(|s| s.unreported + s.budget).collect()),
        ("protected", curve(|s| s.unreported + s.protected).collect()),
    ];
    for (name, line) in levels.into_iter().chain(limit.map(|line| ("limit", line))) {
        let last = line[line.len() - 1];
        chart.draw_series(LineSeries::new(line, FAINT))?;
        let (x, y) = chart.backend_coord(&last);
        root.draw_text(name, &beside, (x + 8, y))?;
    }
    for phase in &report.phases {
        let start = phase.time.start.as_secs_f64();
        chart.draw_series(LineSeries::new([(start, 0.0), (start, top)], FAINT))?;
        let (x, y) = chart.backend_coord(&(start, top));
        root.draw_text(phase.name, &beside, (x + 6, y + 8))?;
    }
    let (x, bottom) = chart.backend_coord(&(end, 0.0));
    let legend = [("storage", STORAGE, 6), ("execution", EXECUTION, 6), ("process RSS", INK, 1)];
    let unreported = report.limit.map(|_| ("unreported", UNREPORTED, 6));
    for ((name, color, half), row) in unreported.into_iter().chain(legend).zip(0..) {
        let y = bottom - 10 - 22 * row;
        root.draw(&Rectangle::new([(x + 10, y - half), (x + 24, y + half)], color.filled()))?;
        root.draw_text(name, &beside, (x + 30, y))?;
    }

    root.present()?;
    drop((chart, root));
    Ok(svg)
}
