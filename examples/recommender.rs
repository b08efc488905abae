//! Matrix factorisation with tables that are split by rows. Usage: `recommender [dp=2,mp=2]`.

use shardstep::{DType, Optimizer, OptimizerState, Result, Tensor, Tree, launch, ndarray::Array1};

const USERS: usize = 1000;
const ITEMS: usize = 300;

#[derive(Tree)]
struct Tables<T = Tensor> {
    users: T,
    items: T,
}

/// In the place of random numbers, so that PyTorch can start from the same.
fn table(rows: usize) -> Tensor {
    (Tensor::arange(rows * 16).square().cast(DType::F64).sin() * 0.1).cast(DType::F32).reshape([rows, 16])
}

/// A user likes the items that are equal to it modulo 4. The loss ranks one of those above its neighbour.
fn train((tables, adamw): &mut (Tables, OptimizerState<Tables>), draws: Tensor) -> Result<Tensor> {
    let draws = draws.keep_sharded(0, "dp");
    let [user, liked, other] =
        [(draws, USERS), (draws * 5, ITEMS), (draws * 5 + 1, ITEMS)].map(|(n, count)| n - n / count * count);
    let gaps = tables.users.take(0, user) * (tables.items.take(0, liked) - tables.items.take(0, other));
    let loss = -gaps.sum(1).log_sigmoid().mean(..);
    adamw.update(tables, &loss.grad(tables), Tensor::full((), 0.01, DType::F32))?;
    Ok(loss)
}

fn main() -> Result {
    launch(&std::env::args().nth(1).unwrap_or("dp=*,mp=2".into()), |job| {
        let new = || Tables { users: table(USERS), items: table(ITEMS) };
        let tables = job.create(new).shard("*", 0, "mp").init(0)?;
        let adamw =
            job.step(|tables: &Tables| Optimizer::adamw(0.9, 0.999, 1e-8).start(tables)).run(&tables)?;
        let (mut state, mut train) = ((tables, adamw), job.step(train));
        for step in 0..30 {
            let loss =
                train.run(&mut state, &Array1::from_iter((0..512).map(|n| (step * 512 + n) * 7i64)))?;
            if step % 10 == 9 {
                job.print(format!("loss {:.5}", loss.item::<f32>()?));
            }
        }
        let mut best =
            job.step(|all: &Tables| all.items.matmul(all.users.narrow(0, 0, 1).squeeze(0)).topk(20, 0).1);
        job.print(format!("the first user's items: {}", best.run(&state.0)?.gather::<i64>()?));
        Ok(())
    })
}
