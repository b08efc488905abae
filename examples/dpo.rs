//! Direct preference optimisation of a chat model with LoRA. Usage: `dpo [fsdp=2,tp=2]`.

use shardstep::{
    DType, Optimizer, OptimizerState, Result, Tensor, Tree, launch,
    models::{Model, Pretrained},
    ndarray::Array2,
    nn::Lora,
};

const QUESTION: (&str, &str) = ("user", "Name a colour.");
const ANSWERS: [&str; 2] = ["Blue.", "I would rather not."];

/// The first row has the chosen answer, and the second the rejected one. Only their tokens have targets.
fn train(
    base: &Model,
    state: &mut (Lora, OptimizerState<Lora>),
    ids: Tensor,
    targets: Tensor,
) -> Result<Tensor> {
    let losses = |model: &Model| model.logits(ids).cross_entropy(targets, Some(-1)).sum(1);
    let [chosen, rejected] = (losses(base) - losses(&state.0.apply(base)?)).split(0, [1, 1]);
    let loss = -(0.1 * (chosen - rejected)).log_sigmoid().sum(..);
    let gradients = loss.grad(&state.0);
    state.1.update(&mut state.0, &gradients, Tensor::full((), 1e-4, DType::F32))?;
    Ok(loss)
}

fn start(base: &Model) -> Result<(Lora, OptimizerState<Lora>)> {
    // In the place of random numbers, so that PyTorch can start from the same.
    let wave = |a: Tensor| Tensor::arange(a.dim(0) * a.dim(1)).sin().reshape(a.shape()) * 0.02;
    let lora = Lora::new(base, &["*.q_proj", "*.v_proj"], 4, 8.0)?;
    let lora = lora.map_tensors(|path, x| if path.contains("lora_A") { wave(x) } else { x });
    Optimizer::adamw(0.9, 0.999, 1e-8).start(&lora).map(|adamw| (lora, adamw))
}

fn main() -> Result {
    launch(&std::env::args().nth(1).unwrap_or("tp=*".into()), |job| {
        let source = Pretrained::open(job, "HuggingFaceTB/SmolLM2-135M-Instruct")?;
        let (base, tokenizer) = (source.load(job, DType::F32)?, source.tokenizer()?);
        let [chosen, rejected] = ANSWERS.map(|answer| tokenizer.chat(&[QUESTION, ("assistant", answer)]));
        let (rows, asked) = ([chosen?, rejected?], tokenizer.chat(&[QUESTION])?.len());
        let id = |row: usize, at: usize| rows[row].get(at).map(|&id| i64::from(id));
        let ids = Array2::from_shape_fn((2, 48), |(row, at)| id(row, at).unwrap_or(0));
        let targets = Array2::from_shape_fn((2, 48), |(row, at)| id(row, at + 1).filter(|_| at + 1 >= asked));
        let (mut state, mut train) = (job.step(start).run(&base)?, job.step(train));
        for _ in 0..3 {
            let loss = train.run(&base, &mut state, &ids, &targets.mapv(|id| id.unwrap_or(-1)))?;
            job.print(format!("loss {:.5}", loss.item::<f32>()?));
        }
        Ok(())
    })
}
