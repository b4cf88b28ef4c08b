//! Seeded tables whose keys have nulls, skew and unusual types.

use fastrand::Rng;

/// Makes a key of some type from the whole number `x`, which may be null.
const KEYS: &[&str] = &[
    "x",
    "x",
    "cast(x as int)",
    "arrow_cast(x % 200, 'UInt8')",
    "cast(x as decimal(20, 3))",
    "cast(x as decimal(50, 2))",
    "cast(x as double) / 4",
    "case x % 97 when 0 then -0.0 when 1 then 0.0 when 2 then 'NaN'::double else x end",
    "case x % 40 when 0 then -0.0 when 1 then 0.0 else x end",
    "cast(case x % 31 when 0 then -0.0 when 1 then 0.0 else x end as real)",
    "arrow_cast(cast(x % 2000 as real), 'Float16')",
    "cast(cast(x as int) as date)",
    "arrow_cast(x, 'Timestamp(Microsecond, Some(\"+02:00\"))')",
    "arrow_cast(x, 'Time64(Microsecond)')",
    "arrow_cast(x, 'Duration(Second)')",
    "arrow_cast(x || ' days', 'Interval(MonthDayNano)')",
    "arrow_cast('a key that is too long to inline ' || x, 'Utf8View')",
    "arrow_cast(x, 'Utf8')",
    "arrow_cast('é' || x, 'LargeUtf8')",
    "arrow_cast(arrow_cast(x, 'Utf8'), 'Binary')",
    "arrow_cast(arrow_cast(arrow_cast(x + 100000, 'Utf8'), 'Binary'), 'FixedSizeBinary(6)')",
    "arrow_cast(arrow_cast(x, 'Utf8'), 'Dictionary(Int32, Utf8)')",
    "arrow_cast(x, 'Dictionary(UInt16, Int64)')",
    "case when x is not null then make_array(x, nullif(x % 3, 0)) end",
    "case when x is not null then named_struct('n', nullif(x % 5, 0), 'x', x) end",
    "named_struct('x', x, 'f', case x % 2 when 0 then -0.0 else 0.0 end * (id % 2 - 0.5))",
];

pub(super) const NAMES: [&str; 3] = ["l", "r", "m"];

/// A query for each of [`NAMES`]. All have the same columns: a unique `id`, a key `k`, a second key
/// `j`, two numbers `a` and `b`, and a string `s`.
pub(super) fn generate(random: &mut Rng) -> [String; 3] {
    let key = KEYS[random.usize(..KEYS.len())];
    let distinct = random.u64(300..4000);
    // Only one table has a common key, which keeps the joins small.
    let skewed = random.usize(..NAMES.len() * 2);
    std::array::from_fn(|table| {
        let rows = if random.u8(..40) == 0 { random.u64(..3) } else { random.u64(500..4000) };
        let common = if table == skewed { random.u64(10..90) } else { 0 };
        let nulls = [0, 0, 1, 5][random.usize(..4)];
        let width = [1, 1, 4, 12][random.usize(..4)];
        let [h1, h2, h3, h4, h5] = std::array::from_fn(|_| {
            format!(
                "((value + {}) * value * {} % 1000003)",
                random.u64(..999),
                random.u64(1..99999)
            )
        });
        format!(
            "select id, {key} as k, j, a, b, s from (select value as id, \
             case when {h1} % 100 < {nulls} then null when {h2} % 100 < {common} then 7 \
             else {h3} % {distinct} end as x, \
             nullif({h4} % 4, 3) as j, nullif({h5} % 50, 0) as a, {h1} % 1000 as b, \
             case when {h2} % 9 > 0 then repeat(cast({h5} as varchar), {width}) end as s \
             from range({rows}))"
        )
    })
}
