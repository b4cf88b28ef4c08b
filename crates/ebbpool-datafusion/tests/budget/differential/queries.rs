//! Seeded queries, each with one right answer.

use fastrand::Rng;

pub(super) struct Query {
    pub(super) sql: String,
    /// Whether the order of its rows is part of the answer.
    pub(super) is_ordered: bool,
}

pub(super) fn generate(random: &mut Rng) -> Query {
    let mut generator = Generator(random);
    let (sql, is_ordered) = match generator.0.u8(..22) {
        0..7 => (generator.join(), false),
        7..9 => (generator.subquery(), false),
        9..13 => (generator.aggregate(), false),
        13..16 => (generator.sort(), true),
        16..18 => (generator.window(), false),
        18..20 => (generator.set_operation(), false),
        _ => (generator.other(), false),
    };
    Query { sql, is_ordered }
}

struct Generator<'a>(&'a mut Rng);

impl Generator<'_> {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.0.usize(..choices.len())]
    }

    /// From one to `most` of `choices`, in any order.
    fn some(&mut self, choices: &[&str], most: usize) -> Vec<String> {
        let mut chosen: Vec<_> = choices.iter().map(ToString::to_string).collect();
        self.0.shuffle(&mut chosen);
        chosen.truncate(self.0.usize(1..=most));
        chosen
    }

    /// A select list of some columns of `tables`.
    fn columns(&mut self, tables: &[&str]) -> String {
        let mut columns = Vec::new();
        for table in tables {
            let chosen = self.some(&["id", "k", "j", "a", "b", "s"], 3);
            columns.extend(chosen.iter().map(|column| format!("{table}.{column}")));
        }
        if self.0.bool() {
            self.0.shuffle(&mut columns);
        }
        named(&columns)
    }

    fn keys(&mut self, left: &str, right: &str) -> String {
        let keys = self.pick(&[
            "L.k = R.k",
            "L.k = R.k",
            "R.k = L.k and L.j = R.j",
            "L.k = R.k and L.a = R.a",
            "L.j = R.j and L.k = R.k",
            "(L.k is not distinct from R.k)",
            "L.id = R.b + 1",
            "L.s = R.s and L.a = R.a",
        ]);
        between(keys, left, right)
    }

    fn filter(&mut self, left: &str, right: &str) -> String {
        let filter = self.pick(&[
            "L.a < R.a",
            "R.b > L.b",
            "L.a + R.b < 500",
            "L.s > R.s",
            "L.id <> R.id and R.a >= L.j",
            "(L.a is null or R.j = 1)",
            "(select max(b) from m) % 2 = 0",
        ]);
        between(filter, left, right)
    }

    fn condition(&mut self, left: &str, right: &str) -> String {
        let (keys, filter) = (self.keys(left, right), self.filter(left, right));
        match self.0.u8(..10) {
            0..3 => keys,
            3..8 => format!("{keys} and {filter}"),
            // With no equal keys, so a nested-loop join.
            _ => between("L.b + R.id < 40 + L.id % 3", left, right),
        }
    }

    /// A table, or something more that has the same columns, called `name`.
    fn input(&mut self, name: &str) -> String {
        let table = self.pick(&["l", "r", "m"]);
        let input = self.pick(&[
            "T",
            "T",
            "T",
            "T",
            "(select s, b, a, j, k, id from T where b % 4 > 0)",
            "(select * from T where id % 2 = 0 union all select * from T where id % 2 = 1)",
            "(select * from T order by s, id limit 900)",
            "(select distinct * from T)",
            "(select * from T order by id limit 5000)",
            "(select T.* from T join l as other on T.id = other.id and T.b <> other.a)",
        ]);
        format!("{} as {name}", input.replace('T', table))
    }

    fn join(&mut self) -> String {
        let (x, y, on) = (self.input("x"), self.input("y"), self.condition("x", "y"));
        let (kind, tables): (_, &[_]) = match self.0.u8(..14) {
            0..4 => ("inner", &["x", "y"]),
            4..10 => (self.pick(&["left", "right", "full"]), &["x", "y"]),
            10..12 => (self.pick(&["left semi", "left anti"]), &["x"]),
            _ => (self.pick(&["right semi", "right anti"]), &["y"]),
        };
        let mut tables = tables.to_vec();
        let mut from = format!("{x} {kind} join {y} on {on}");
        match self.0.u8(..10) {
            0..2 => {
                let kind = self.pick(&["inner", "left", "full"]);
                let filter = self.filter(tables[0], "z");
                let on = format!("{}.id = z.id and {filter}", tables[0]);
                from += &format!(" {kind} join {} on {on}", self.input("z"));
                tables.push("z");
            }
            2 => from += " cross join (select id from m where id < 3) as few",
            _ => {}
        }
        format!("select {} from {from}", self.columns(&tables))
    }

    fn subquery(&mut self) -> String {
        let (x, y, on) = (self.input("x"), self.input("y"), self.condition("x", "y"));
        let test = match self.0.u8(..6) {
            0 => format!("exists (select 1 from {y} where {on})"),
            1 => format!("not exists (select 1 from {y} where {on})"),
            2 => format!("x.k in (select k from {y})"),
            3 => format!("x.k not in (select k from {y} where b < 700)"),
            4 => format!("x.b not in (select a from {y} where x.j = y.j)"),
            _ => format!("x.a < (select max(a) from {y} where x.k = y.k)"),
        };
        // Beside an `or`, a subquery becomes a mark join.
        let or = self.pick(&["", " or x.b < 100"]);
        format!("select {} from {x} where {test}{or}", self.columns(&["x"]))
    }

    fn aggregate(&mut self) -> String {
        let keys = self.some(&["k", "j", "b", "s", "id"], 3).join(", ");
        let functions = [
            "count(*)",
            "sum(a)",
            "avg(cast(b as decimal(10, 2)))",
            "min(s)",
            "max(s) filter (where a > 10)",
            "count(distinct k)",
            "count(distinct s)",
            "sum(distinct a)",
            "count(distinct b) filter (where a > 10)",
            "string_agg(distinct s, ',' order by s)",
            "median(b)",
            "bool_or(a > 25)",
            "bit_xor(b)",
            "nth_value(b, 2 order by id)",
            "array_sort(array_agg(distinct j))",
            "array_agg(s order by id)",
            "array_sort(array_agg(a))",
            "string_agg(s, ',' order by id desc)",
            "first_value(s order by b, id)",
            "last_value(a order by id)",
        ];
        let (values, mut from) = (named(&self.some(&functions, 3)), self.input("x"));
        match self.0.u8(..10) {
            0 => format!("select distinct {keys} from {from}"),
            1 => format!("select count(*) from (select distinct {keys} from {from} limit 5000)"),
            2 => format!("select {values} from {from}"),
            _ => {
                // With no limit at all, DataFusion gets an `order by` in grouping sets wrong.
                let sets = if values.contains("order by") {
                    "K"
                } else {
                    self.pick(&["K", "rollup (K)", "cube (K)"])
                };
                let groups = sets.replace('K', &keys);
                // Sorted rows are aggregated in other ways.
                if let order @ ("j" | "k" | "k, j" | "id") =
                    self.pick(&["j", "k", "k, j", "id", "", "", "", ""])
                {
                    from = format!("(select * from {from} order by {order} limit 9000)");
                }
                format!("select {keys}, {values} from {from} group by {groups}")
            }
        }
    }

    /// An order in which no two rows tie.
    fn order(&mut self, unique: &str) -> String {
        let mut keys = self.some(&["x.k", "x.j", "x.a", "x.s"], 2);
        for key in &mut keys {
            *key += self.pick(&["", " desc", " nulls first", " desc nulls last"]);
        }
        format!("order by {}, {unique}", keys.join(", "))
    }

    fn sort(&mut self) -> String {
        let limit = self.pick(&["", "", " limit 10", " limit 2000 offset 100"]);
        let x = self.input("x");
        if self.0.bool() {
            return format!(
                "select {} from {x} {}{limit}",
                self.columns(&["x"]),
                self.order("x.id")
            );
        }
        let (y, on) = (self.input("y"), self.condition("x", "y"));
        let (kind, order) = (self.pick(&["inner", "left", "full"]), self.order("x.id, y.id"));
        format!(
            "select {} from {x} {kind} join {y} on {on} {order}{limit}",
            self.columns(&["x", "y"])
        )
    }

    fn window(&mut self) -> String {
        let calls = [
            "row_number() over (P O)",
            "rank() over (P order by a)",
            "lag(s, 2) over (P O)",
            "sum(a) over (P O rows between 3 preceding and 1 following)",
            "max(b) over (P)",
            "count(a) over (P O)",
            "count(s) filter (where a > 10) over (P)",
            "min(s) over (P O rows between unbounded preceding and unbounded following)",
            "ntile(7) over (P O)",
            "cume_dist() over (P order by a)",
            "last_value(s) over (P O rows between 1 preceding and unbounded following)",
        ];
        let mut calls = self.some(&calls, 2);
        for call in &mut calls {
            let partition = self.pick(&["partition by x.k", "partition by x.j", ""]);
            *call = call.replace('O', &self.order("x.id")).replace('P', partition);
        }
        format!("select id, k, {} from {}", named(&calls), self.input("x"))
    }

    /// Operators of their own, and those that an optimizer rule puts in the place of others.
    fn other(&mut self) -> String {
        let (x, y, on) = (self.input("x"), self.input("y"), self.condition("x", "y"));
        let join =
            format!("(select x.* from {x} {} join {y} on {on})", self.pick(&["inner", "left"]));
        let from = if self.0.bool() { x } else { format!("{join} as x") };
        let query = self.pick(&[
            "select distinct on (k) k, id, s from F order by k, s, id",
            "select b, max(id) from F group by b order by 2 desc limit 400",
            "select distinct id from F order by id limit 700",
            "select distinct id, s from F limit 9000",
            "select id, s from (select *, row_number() over (partition by b order by id) as n \
             from F) where n < 3",
            "select b, unnest(strings) from (select b, array_agg(s) as strings from F group by b)",
            "select k, j, count(*), max(s) from F group by grouping sets ((k), (j), (k, j))",
            "with recursive walk as (select id, 0 as depth from l where id % 3 = 0 union all \
             select x.b, depth + 1 from walk join F on walk.id = x.id and x.a > depth \
             where depth < 2) select depth, count(*), sum(id) from walk group by depth",
        ]);
        query.replace('F', &from)
    }

    fn set_operation(&mut self) -> String {
        let columns = self.some(&["k", "j", "s", "a"], 2).join(", ");
        let operation = self.pick(&["union", "except", "intersect"]);
        let (x, y) = (self.input("x"), self.input("y"));
        format!("select {columns} from {x} {operation} select {columns} from {y}")
    }
}

fn between(template: &str, left: &str, right: &str) -> String {
    template.replace('L', left).replace('R', right)
}

fn named(expressions: &[String]) -> String {
    let named = expressions.iter().enumerate().map(|(index, it)| format!("{it} as c{index}"));
    named.collect::<Vec<_>>().join(", ")
}
