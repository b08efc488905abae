//! Sentence embeddings from all-MiniLM-L6-v2, for a padded batch. Usage: `encoder [dp=2,tp=2]`.

use shardstep::{
    AttentionOptions, Checkpoint, Keep, Tensor, Tree, launch,
    models::{Files, Tokenizer, download},
    ndarray::{Array1, Array2},
    nn::{Embedding, LayerNorm, Linear},
};

const SENTENCES: [&str; 3] = ["A cat sleeps.", "The kitten is having a long nap on the sofa.", "Rates rose."];

#[derive(Tree)]
struct Bert<T = Tensor> {
    #[tree(name = "embeddings.word_embeddings")]
    words: Embedding<T>,
    #[tree(name = "embeddings.position_embeddings")]
    positions: Embedding<T>,
    #[tree(name = "embeddings.token_type_embeddings")]
    kinds: Embedding<T>,
    #[tree(name = "embeddings.LayerNorm")]
    norm: LayerNorm<T>,
    #[tree(name = "encoder.layer")]
    layers: Vec<Layer<T>>,
}

#[derive(Tree)]
struct Layer<T = Tensor> {
    attention: Attention<T>,
    #[tree(name = "intermediate.dense")]
    up: Linear<T>,
    output: Output<T>,
}

#[derive(Tree)]
struct Attention<T = Tensor> {
    #[tree(name = "self.query")]
    query: Linear<T>,
    #[tree(name = "self.key")]
    key: Linear<T>,
    #[tree(name = "self.value")]
    value: Linear<T>,
    output: Output<T>,
}

#[derive(Tree)]
struct Output<T = Tensor> {
    dense: Linear<T>,
    #[tree(name = "LayerNorm")]
    norm: LayerNorm<T>,
}

fn similarities(bert: &Bert, ids: Tensor, lengths: Tensor) -> Tensor {
    let ([batch, length], at) = (ids.dims(), Tensor::arange(ids.dim(1)));
    let x = bert.words.forward(ids.shard(0, "dp"))
        + bert.positions.forward(at)
        + bert.kinds.forward(at.zeros_like());
    let mut x = bert.norm.forward(x);
    for Layer { attention: Attention { query, key, value, output: mix }, up, output } in &bert.layers {
        let heads = |linear: &Linear| linear.forward(x).reshape((batch, length, 12, 32)).transpose(1, 2);
        let mixed =
            heads(query).attention(heads(key), heads(value), AttentionOptions::new().end_key(lengths));
        x = mix.norm.forward(x + mix.dense.forward(mixed.transpose(1, 2).reshape(x.shape())));
        x = output.norm.forward(x + output.dense.forward(up.forward(x).gelu()));
    }
    let sums = at.lt(lengths.unsqueeze(1)).unsqueeze(2).select(x, 0).sum(1);
    let units = sums * sums.square().sum(Keep(1)).rsqrt();
    units.matmul(units.transpose(0, 1))
}

fn main() -> shardstep::Result {
    launch(&std::env::args().nth(1).unwrap_or("dp=*,tp=2".into()), |job| {
        let folder = download(job, "sentence-transformers/all-MiniLM-L6-v2", Files::OfAnyModel)?;
        let bert = job.create(|| -> shardstep::Result<Bert> {
            let mut bert: Bert = Checkpoint::open(&folder)?.tree()?;
            bert.visit(|_, norm: &mut LayerNorm| norm.eps = 1e-12);
            Ok(bert)
        });
        let bert = bert.shard("*.self.*", 0, "tp").shard("*.intermediate.*", 0, "tp");
        let bert = bert.shard("*.output.dense.weight", 1, "tp").load(&folder)?;
        let tokenizer = Tokenizer::read(&folder)?.ok_or("the model has no tokenizer")?;
        let rows = SENTENCES.map(|text| tokenizer.encode(text)).into_iter().collect::<Result<Vec<_>, _>>()?;
        let lengths = Array1::from_iter(rows.iter().map(|row| row.len() as i64));
        let ids = Array2::from_shape_fn((3, 16), |(row, at)| rows[row].get(at).map_or(0, |&id| id as i64));
        job.print(format!("{:.4}", job.step(similarities).run(&bert, &ids, &lengths)?.gather::<f32>()?));
        Ok(())
    })
}
