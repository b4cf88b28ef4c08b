//! The ratios as bars on a logarithmic scale, which start from parity.

use std::path::Path;

use anyhow::Result;
use ebbpool_benches::Outcome;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

const WIDTH: u32 = 980;
const LABELS: u32 = 430;
const ROW: u32 = 20;
const AHEAD: RGBColor = RGBColor(0x3d, 0x8b, 0xc4);
const BEHIND: RGBColor = RGBColor(0xe6, 0x7e, 0x22);
const INK: RGBColor = RGBColor(0x33, 0x3b, 0x44);

pub(crate) fn draw(rows: &[Outcome], path: &Path) -> Result<()> {
    let bars: Vec<_> = rows.iter().filter_map(|row| Some((&row.work, row.ratio()?))).collect();
    let ratios = || bars.iter().map(|(_, (_, ratio))| *ratio);
    // Room is left on the right for the longest bar's caption.
    let (least, most) = (ratios().fold(1.0, f64::min) * 0.8, ratios().fold(1.0, f64::max) * 8.0);

    let root = SVGBackend::new(path, (WIDTH, ROW * bars.len() as u32 + 60)).into_drawing_area();
    root.fill(&WHITE)?;
    let text = |side| ("sans-serif", 15).into_font().color(&INK).pos(Pos::new(side, VPos::Center));
    let title = "The best peer's cost as a multiple of ebbpool's; logarithmic, from parity";
    root.draw_text(title, &text(HPos::Left), (LABELS as i32, 20))?;
    let mut chart = ChartBuilder::on(&root)
        .margin_top(40)
        .margin_bottom(20)
        .margin_left(LABELS)
        .build_cartesian_2d((least..most).log_scale(), bars.len() as f64..0.0)?;

    for (&(work, (peer, ratio)), top) in bars.iter().zip((0..).map(f64::from)) {
        let colour = if ratio < 1.0 { BEHIND } else { AHEAD };
        chart.draw_series([Rectangle::new(
            [(1.0, top + 0.15), (ratio, top + 0.85)],
            colour.filled(),
        )])?;
        let (end, middle) = chart.backend_coord(&(ratio.max(1.0), top + 0.5));
        root.draw_text(&work.replace('`', ""), &text(HPos::Right), (LABELS as i32 - 8, middle))?;
        root.draw_text(&format!("{ratio:.1}x {peer}"), &text(HPos::Left), (end + 6, middle))?;
    }
    chart.draw_series([PathElement::new([(1.0, 0.0), (1.0, bars.len() as f64)], INK)])?;
    Ok(root.present()?)
}
