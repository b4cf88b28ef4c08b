use std::fs;
use std::path::Path;

use anyhow::Result;
use clap::Parser;

use crate::{Options, run};

/// Runs the queries of `folder` on its tables.
async fn sql(folder: &Path, output: &Path, pool: &str, queries: &[&str]) -> Result<()> {
    let [data, output] = [folder, output].map(|path| path.display().to_string());
    let options = ["sql", "--data", &data, "--output", &output, "--pool", pool, "--concurrent"];
    let files = queries.iter().map(|name| format!("{data}/{name}.sql"));
    run(Options::try_parse_from(options.map(String::from).into_iter().chain(files))?).await
}

#[tokio::test]
async fn files_as_people_save_them_give_their_rows_on_every_pool() -> Result<()> {
    let folder = tempfile::Builder::new().prefix("data [1] ").tempdir()?;
    let write = |name, text| fs::write(folder.path().join(name), text);
    write("Sales.CSV", "\u{feff}id;note\r\n2;\"two\nlines\"\r\n1;a,b\r\n")?;
    write("rows.sql", "\u{feff}select note, make_array(id) as ids from Sales order by id;\r\n")?;
    write("none.sql", "select md5(note) as hash from sales where id > 2")?;
    write("broken.sql", "select 1 / (id - 2) from sales")?;

    for pool in ["ebbpool", "greedy", "fair", "none"] {
        let output = folder.path().join(pool);
        sql(folder.path(), &output, pool, &["rows", "broken", "none"]).await?;
        let read = |name| fs::read_to_string(output.join(name));
        assert_eq!(read("rows.csv")?, "note,ids\n\"a,b\",[1]\n\"two\nlines\",[2]\n");
        assert_eq!(read("none.csv")?, "hash\n");
        assert_eq!(fs::read_dir(&output)?.count(), 2);
    }
    Ok(())
}

#[tokio::test]
async fn a_table_is_never_overwritten_by_a_result() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("t.csv"), "n\n1\n")?;
    fs::write(folder.path().join("t.sql"), "select n + 1 from t")?;
    let error = sql(folder.path(), folder.path(), "ebbpool", &["t"]).await.unwrap_err();
    assert!(error.to_string().contains("--output"), "{error}");
    assert_eq!(fs::read_to_string(folder.path().join("t.csv"))?, "n\n1\n");
    Ok(())
}
