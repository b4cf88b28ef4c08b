//! The look of the command's tables.

use std::ops::RangeBounds;

use comfy_table::{CellAlignment, Row, Table, presets};

/// Lays out `rows` under `header`, with the columns in `numeric` aligned to the right.
pub(crate) fn render(
    header: impl Into<Row>,
    rows: impl IntoIterator<Item = impl Into<Row>>,
    numeric: impl RangeBounds<usize>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if numeric.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}
