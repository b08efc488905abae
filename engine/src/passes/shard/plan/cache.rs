//! The solver's answers on disk, under a digest of the whole question and of the solver's source.

use std::{
    hash::Hash,
    path::Path,
    sync::LazyLock,
    time::{Duration, Instant},
};

use shardstep_device::Cache;
use shardstep_sharding::{Costs, Mesh, SOURCE_DIGEST, SizeRange, SolvedPlan, Value, solve};
use xxhash_rust::xxh3::Xxh3;

const FORMAT: &str = "plans-v1";
/// A quicker search is not worth a file.
const WORTH_KEEPING: Duration = Duration::from_millis(20);

/// All that a plan depends on.
#[derive(Clone, Copy, Hash)]
pub(super) struct PlanQuery<'a> {
    pub values: &'a [Value],
    pub mesh: &'a Mesh,
    pub costs: &'a Costs,
    pub ranges: &'a [SizeRange],
}

impl PlanQuery<'_> {
    pub fn solve(&self) -> SolvedPlan {
        static SHARED: LazyLock<Option<Cache>> = LazyLock::new(|| Some(open(&Cache::default_root()?)));
        SHARED.as_ref().map_or_else(|| self.search(), |cache| self.solve_with(cache, WORTH_KEEPING))
    }

    fn search(&self) -> SolvedPlan {
        solve(self.values, self.mesh, self.costs, self.ranges)
    }

    fn key(&self) -> String {
        let mut hasher = Xxh3::new();
        (SOURCE_DIGEST, self).hash(&mut hasher);
        format!("{:032x}", hasher.digest128())
    }

    fn solve_with(&self, cache: &Cache, worth_keeping: Duration) -> SolvedPlan {
        let key = self.key();
        if let Some(plan) = cache.read(&key).and_then(|bytes| postcard::from_bytes(&bytes).ok()) {
            return plan;
        }
        let start = Instant::now();
        let plan = self.search();
        if start.elapsed() >= worth_keeping
            && let Ok(bytes) = postcard::to_stdvec(&plan)
        {
            cache.write(&key, &bytes);
        }
        plan
    }
}

fn open(root: &Path) -> Cache {
    Cache::new(root, FORMAT)
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, fs, thread};

    use shardstep_sharding::{Layout, Life, Origin, Placement};

    use super::*;

    /// A matrix whose rows are split, and which is then gathered.
    fn gather(rows: usize) -> [Value; 2] {
        let value = |layout, operands| Value {
            origin: Origin::at(layout),
            operands,
            shape: vec![rows.into(), 8.into()],
            element_bytes: 4,
            life: Life::Long,
            is_backward: false,
            loops: Vec::new(),
        };
        [value(Layout::default().with(0, Placement::Shard(0)), vec![]), value(Layout::default(), vec![0])]
    }

    fn with_problem(check: impl FnOnce(PlanQuery)) {
        let mesh = Mesh::parse("tp=2", None).unwrap();
        check(PlanQuery { values: &gather(6), mesh: &mesh, costs: &Costs::new(&mesh), ranges: &[] });
    }

    #[test]
    fn a_plan_is_read_back_whole_and_a_damaged_one_is_replaced() {
        with_problem(|problem| {
            let root = tempfile::tempdir().unwrap();
            let (cache, expected) = (open(root.path()), format!("{:?}", problem.search()));
            let check = || assert_eq!(format!("{:?}", problem.solve_with(&cache, Duration::ZERO)), expected);
            thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(check))));
            let entry = root.path().join(FORMAT).join(problem.key());
            let whole = fs::read(&entry).unwrap();
            check();
            fs::write(&entry, &whole[..whole.len() - 1]).unwrap();
            check();
            assert_eq!(fs::read(&entry).unwrap(), whole);

            let marked = SolvedPlan { cost: 7, ..problem.search() };
            cache.write(&problem.key(), &postcard::to_stdvec(&marked).unwrap());
            assert_eq!(problem.solve_with(&cache, Duration::ZERO).cost, 7, "the entry was not used");
        });
    }

    #[test]
    fn each_part_of_a_problem_changes_its_key() {
        with_problem(|problem| {
            let keys = [
                problem.key(),
                PlanQuery { values: &gather(7), ..problem }.key(),
                PlanQuery { mesh: &Mesh::parse("tp=3", None).unwrap(), ..problem }.key(),
                PlanQuery { costs: &Costs { held_byte: 1, ..problem.costs.clone() }, ..problem }.key(),
                PlanQuery {
                    ranges: &[SizeRange { min: 0, max: None, hint: None, is_divisible: true }],
                    ..problem
                }
                .key(),
            ];
            assert_eq!(HashSet::from(keys).len(), 5);
        });
    }
}
