DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

demo: setup
	@echo "A prompt of about 4096 tokens, a lighthouse keeper's logbook, ends in this question:"
	@$(BIN)/python -m polyhead.cli.demo_prompt | tail -n 1; echo
	$(BIN)/python -m polyhead.cli.demo_prompt | \
		$(BIN)/polyhead generate $(DEMO_MODEL) --file - --dtype bfloat16 --max-new-tokens 64 --compare
