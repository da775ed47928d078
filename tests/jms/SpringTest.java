import static org.junit.Assert.assertEquals;

import java.util.List;
import org.junit.ClassRule;
import org.junit.Test;

/** The Spring program of the manual. */
public final class SpringTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    @Test
    public void theExampleGetsItsAnswers() throws Exception {
        assertEquals(List.of("order 1 is shipped", "order 2 is shipped", "order 3 is shipped"), Orders.run(url("a", "")));
        awaitStored("queue:orders", 0);
    }
}
