//! Cuts a checked request into one request for each prompt, whose samples keep their seeds and bits.

use std::ops::Range;

use super::array::Array;
use super::fields::RequestFields;
use super::params::Params;
use super::raw::RawRequest;
use crate::error::Result;

impl RequestFields {
    /// A copy in which each list with an entry for each prompt or sample is empty.
    pub fn with_empty_lists(&self) -> Self {
        fn emptied<T>(list: Option<&Vec<T>>) -> Option<Vec<T>> {
            list.map(|_| Vec::new())
        }
        let mut fields = Self {
            prompts: emptied(self.prompts.as_ref()),
            negative_prompts: emptied(self.negative_prompts.as_ref()),
            input_ids: emptied(self.input_ids.as_ref()),
            messages: emptied(self.messages.as_ref()),
            seeds: emptied(self.seeds.as_ref()),
            initial_seeds: emptied(self.initial_seeds.as_ref()),
            step_seeds: emptied(self.step_seeds.as_ref()),
            ..self.clone()
        };
        fields.set_per_prompt_windows(emptied(self.per_prompt_windows()));
        fields
    }
}

pub struct Split {
    whole: Params,
    /// Kept so that a part costs its own size, and not the whole's.
    settings: RequestFields,
}

impl Split {
    pub fn new(whole: Params) -> Self {
        Self { settings: whole.fields().with_empty_lists(), whole }
    }

    pub fn num_prompts(&self) -> usize {
        self.whole.fields().sample_seeds().len() / self.settings.group_size()
    }

    pub fn part(&self, prompt: usize) -> Result<RawRequest> {
        fn cut<T: Clone>(list: Option<&Vec<T>>, range: &Range<usize>) -> Option<Vec<T>> {
            list.map(|list| list[range.clone()].to_vec())
        }
        let whole = self.whole.fields();
        let prompts = prompt..prompt + 1;
        let rows = prompts.start * whole.group_size()..prompts.end * whole.group_size();
        let mut request = RawRequest::from(RequestFields {
            prompts: cut(whole.prompts.as_ref(), &prompts),
            negative_prompts: cut(whole.negative_prompts.as_ref(), &prompts),
            input_ids: cut(whole.input_ids.as_ref(), &prompts),
            messages: cut(whole.messages.as_ref(), &prompts),
            seed: whole.seed.filter(|_| self.num_prompts() == 1),
            seeds: cut(whole.seeds.as_ref(), &rows),
            initial_seeds: cut(whole.initial_seeds.as_ref(), &rows),
            step_seeds: cut(whole.step_seeds.as_ref(), &rows),
            ..self.settings.clone()
        });
        request.fields.set_per_prompt_windows(cut(whole.per_prompt_windows(), &prompts));
        let Params::Diffusion(params) = &self.whole else { return Ok(request) };
        for (name, array) in &params.tensors {
            let range = if array.shape()[0] == self.num_prompts() { &prompts } else { &rows };
            let bytes = range.clone().map(|index| array.at(&[index]).bytes).collect::<Vec<_>>();
            let shape = [&[range.len()], &array.shape()[1..]].concat();
            request
                .tensors
                .insert(name.clone(), Array::new(array.element_type(), &shape, bytes.concat())?);
        }
        Ok(request)
    }
}
