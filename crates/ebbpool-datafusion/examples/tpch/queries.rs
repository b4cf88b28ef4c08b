//! The 22 queries with the specification's validation parameters, and two that need much memory.

use std::str::FromStr;

use tpchgen::q_and_a::{answers_sf1, queries};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Query {
    Tpch(i32),
    Sort,
    Agg,
}

impl Query {
    pub(crate) fn all() -> Vec<Self> {
        (1..=22).map(Self::Tpch).chain([Self::Sort, Self::Agg]).collect()
    }

    pub(crate) fn name(self) -> String {
        match self {
            Self::Tpch(number) => format!("q{number}"),
            Self::Sort => "sort".into(),
            Self::Agg => "agg".into(),
        }
    }

    pub(crate) fn sql(self, scale: f64) -> String {
        match self {
            Self::Tpch(number) => tpch(number, scale),
            Self::Sort => {
                "select * from lineitem order by l_extendedprice, l_orderkey, l_linenumber".into()
            }
            Self::Agg => "select l_orderkey, l_partkey, count(*), sum(l_quantity) \
                          from lineitem group by l_orderkey, l_partkey"
                .into(),
        }
    }

    /// The answer that TPC publishes, which exists only at scale 1.
    pub(crate) fn published_answer(self, scale: f64) -> Option<&'static str> {
        match self {
            // In `tpchgen`'s copies, q11's keys are cut short and q17's figure is off by cents.
            Self::Tpch(11 | 17) => None,
            Self::Tpch(number) if scale == 1.0 => answers_sf1::answer(number),
            _ => None,
        }
    }
}

impl FromStr for Query {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::all().into_iter().find(|q| q.name().eq_ignore_ascii_case(name.trim()));
        known.ok_or("the queries are q1 to q22, sort and agg")
    }
}

/// What stands for `:1`, `:2` and so on in each query.
const PARAMETERS: [&str; 22] = [
    "90",
    "15,BRASS,EUROPE",
    "BUILDING,1995-03-15",
    "1993-07-01",
    "ASIA,1994-01-01",
    "1994-01-01,0.06,24",
    "FRANCE,GERMANY",
    "BRAZIL,AMERICA,ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY,FRACTION",
    "MAIL,SHIP,1994-01-01",
    "special,requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45,MEDIUM POLISHED,49,14,23,45,19,3,36,9",
    "Brand#23,MED BOX",
    "300",
    "Brand#12,Brand#23,Brand#34,1,10,20",
    "forest,1994-01-01,CANADA",
    "SAUDI ARABIA",
    "13,31,23,29,30,18,17",
];

fn tpch(number: i32, scale: f64) -> String {
    let mut sql = queries::query(number).expect("there are 22 queries").to_owned();
    let parameters: Vec<_> = PARAMETERS[number as usize - 1].split(',').collect();
    // Backwards, so that `:10` is not taken for `:1`.
    for (index, value) in parameters.iter().enumerate().rev() {
        sql = sql.replace(&format!(":{}", index + 1), value);
    }
    let sql = sql.trim_end_matches(';');
    match number {
        1 => sql.replace("day (3)", "day"),
        2 | 18 | 21 => format!("{sql} limit 100"),
        3 => format!("{sql} limit 10"),
        // DataFusion would compute these bounds in floating point, and lose 0.07.
        6 => sql.replace("0.06 - 0.01 and 0.06 + 0.01", "0.05 and 0.07"),
        10 => format!("{sql} limit 20"),
        // The second key puts equal values in one order.
        11 => format!("{}, ps_partkey", sql.replace("FRACTION", &(0.0001 / scale).to_string())),
        15 => {
            let parts: Vec<_> = sql.split(';').collect();
            let (_, view) = parts[0].split_once(" as\n").expect("q15 starts with a view");
            format!("with revenue (supplier_no, total_revenue) as ({view}) {}", parts[1])
                .replace("revenue:s", "revenue")
        }
        _ => sql.to_owned(),
    }
}
