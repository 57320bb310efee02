//! candle's tensors in the dataset cache.

use super::*;
use memory::measure;
use transformer::Transformer;

#[test]
fn the_cache_takes_free_room_and_gives_it_up_before_any_graph() -> Result<()> {
    let (model, budget) = (Transformer::new(2, 32, DType::F32)?, Budget::new(32 * MIB));
    let trainer = Trainer::new(&budget, model.variables.clone())?;
    let dataset = trainer.dataset(0..100, |_: &u32| Ok((transformer::ids(4, 32)?, random(&[MIB / 4]))));
    for _ in 0..2 {
        (0..100).for_each(|id| drop(dataset.get(&id).unwrap()));
        let full = dataset.stats().samples;
        assert!(full > 20 && budget.free_bytes() < 2 * MIB);
        let (sample, mut pass) = (dataset.get(&99).unwrap(), Pass(Some(trainer.tape()?)));
        let loss = model.loss(&mut pass, &sample.0)?;
        pass.0.unwrap().backward(&loss)?;
        assert!((1..full).contains(&dataset.stats().samples));
    }
    assert_eq!(trainer.stats().recomputations, 0);
    Ok(())
}

#[test]
fn a_sample_keeps_no_more_alive_than_it_weighs() {
    let weights = matrices(1, 256);
    let makers: [&dyn Fn() -> Result<Tensor>; 4] = [
        &|| random(&[256, 256]).narrow(0, 0, 1),
        &|| random(&[256, 256]).t(),
        &|| weights[0].exp()?.sum_all(),
        &|| Tensor::new(&[[[1u8]]], CPU),
    ];
    for make in makers {
        let cached = std::sync::Mutex::new(None);
        let usage =
            measure(|| *cached.lock().unwrap() = make().and_then(tensorheap_candle::Cached::new).ok());
        let options = tensorheap::policy::dataset::DatasetOptions::new();
        let cache = options.build_fn([0], move |_| Ok(cached.lock().unwrap().take().unwrap()));
        assert!(!cache.get(&0).unwrap().track_op());
        let weight = cache.stats().held_bytes;
        assert!((usage.kept..usage.kept + 1024).contains(&weight), "{weight} for {}", usage.kept);
    }
}

#[test]
fn a_loaders_error_reaches_the_reader() {
    let dataset =
        Rig::new(&[]).trainer.dataset([0], |_| -> Result<Tensor> { candle_core::bail!("torn file") });
    assert!(dataset.get(&0).unwrap_err().to_string().contains("torn file"));
}
