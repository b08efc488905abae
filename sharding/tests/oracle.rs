//! Shards lie where PyTorch's DTensor puts them.

use std::{env, fs, path::Path};

use serde_json::{Value, from_value};
use shardstep_sharding::{Expr, Layout, Mesh, Placement, Reduction, Role, Var};

struct Case {
    shape: Vec<usize>,
    mesh: Mesh,
    layout: Layout,
    /// For each rank, the shape of its shard.
    shapes: Vec<Vec<usize>>,
    /// For each rank, where its shard starts.
    offsets: Vec<Vec<usize>>,
}

fn placement(text: &str) -> Placement {
    match text.split_at(1) {
        ("R", "") => Placement::Replicate,
        ("S", dim) => Placement::Shard(dim.parse().unwrap()),
        ("P", _) => Placement::Partial(Reduction::Sum),
        _ => panic!("`{text}` is no placement"),
    }
}

fn case(line: &str) -> Case {
    let mut case: Value = serde_json::from_str(line).unwrap();
    let sizes: Vec<usize> = from_value(case["mesh"].take()).unwrap();
    let axes: Vec<_> = sizes.iter().enumerate().map(|(axis, size)| format!("a{axis}={size}")).collect();
    let placements: Vec<String> = from_value(case["placements"].take()).unwrap();
    Case {
        shape: from_value(case["shape"].take()).unwrap(),
        mesh: Mesh::parse(&axes.join(","), None).unwrap(),
        layout: Layout::new(&placements.iter().map(|text| placement(text)).collect::<Vec<_>>()),
        shapes: from_value(case["local_shapes"].take()).unwrap(),
        offsets: from_value(case["offsets"].take()).unwrap(),
    }
}

fn for_each_case(check: impl Fn(&Case, &str)) {
    let oracle = env::var_os("SHARDSTEP_ORACLE").unwrap_or_else(|| "tests/oracle".into());
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(oracle).join("dtensor/layouts.jsonl");
    let lines = fs::read_to_string(path).unwrap();
    assert!(!lines.is_empty());
    lines.lines().for_each(|line| check(&case(line), line));
}

#[test]
fn regions_match_the_oracle() {
    for_each_case(|Case { shape, mesh, layout, shapes, offsets }, line| {
        let (found_shapes, found_offsets): (Vec<Vec<_>>, Vec<Vec<_>>) = (0..mesh.ranks())
            .map(|rank| layout.region(shape, mesh, rank).iter().map(|span| (span.len(), span.start)).unzip())
            .unzip();
        assert_eq!((&found_shapes, &found_offsets), (shapes, offsets), "{line}");
    });
}

#[test]
fn shards_of_unbacked_sizes_match_the_oracle() {
    for_each_case(|Case { shape, mesh, layout, shapes, offsets }, line| {
        let unbacked = |(id, &size): (usize, &usize)| Var::below(Role::Size, id, 2 * size + 2).into();
        let sizes: Vec<Expr> = shape.iter().enumerate().map(unbacked).collect();
        let (lens, starts) = (layout.local_shape(&sizes, mesh), layout.offsets(&sizes, mesh));
        for rank in 0..mesh.ranks() {
            let coords = mesh.coords(rank);
            let var = |var: &Var| if var.role == Role::Size { shape[var.id] } else { coords[var.id] } as i64;
            for dim in 0..shape.len() {
                assert_eq!(lens[dim].eval(&var), shapes[rank][dim] as i64, "{line}");
                let starts_right = starts[dim].eval(&var) == offsets[rank][dim] as i64;
                assert!(starts_right || shapes[rank][dim] == 0, "{line}");
            }
        }
    });
}
